import os


def pytest_configure(config):
    """All test processes share one cache of kernels, which is not the user's own."""
    if hasattr(config, "cache"):
        os.environ.setdefault("GRADSWEEP_CACHE", str(config.cache.mkdir("kernels")))
