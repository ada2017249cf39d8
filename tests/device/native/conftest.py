import os

# Without this setting, test_in_a_child.py runs them in a process that has a GPU or its stand-in.
if os.environ.get("GRADSWEEP_TEST_DEVICE") != "cuda":
    collect_ignore_glob = ["test_*"]
