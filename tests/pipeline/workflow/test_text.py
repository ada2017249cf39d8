import pytest

from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.workflow.text import MAX_BYTES, parse_yaml, read_yaml

TEXT = "name: étude\nenv:\n  name: lqr\nsweep:\n  sigma: [0.1, 0.2]\n"
DATA = {"name": "étude", "env": {"name": "lqr"}, "sweep": {"sigma": [0.1, 0.2]}}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    path = tmp_path / "mon étude.yaml"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_yaml(path) == DATA


def test_a_legacy_encoding_is_named(tmp_path):
    (tmp_path / "w").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(InputError, match="save the file as UTF-8"):
        read_yaml(tmp_path / "w")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1.0e3", 1000.0),
        ("1E3", 1000.0),
        ("0.01", 0.01),
        (".5", 0.5),
        ("1_000", 1000),
        ("+3", 3),
        ("0", 0),
        ("-.inf", float("-inf")),
        ("no", False),
        ("Off", False),
        ("TRUE", True),
        ("None", None),
        ("none", "none"),
        ("'1e-3'", "1e-3"),
        ("'007'", "007"),
        ("2024-01-31", "2024-01-31"),
        ("1:30", "1:30"),
        ("sim.py:make", "sim.py:make"),
    ],
)
def test_scalars(text, value):
    found = parse_yaml(f"key: {text}")["key"]
    assert (found, type(found)) == (value, type(value))


def test_keys_are_text():
    assert parse_yaml("{on: 1, 2: no}") == {"on": 1, "2": False}


def test_anchors_and_merges():
    data = parse_yaml("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}")
    assert data["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nhorizon: 2\nseed: 3", "line 3: .*duplicate key .seed.*; keep one"),
        ("env:\n\tname: lqr", "line 2: .*tab"),
        ("sigma: 0,3", "line 1: 0,3 is not a number"),
        ("k: [1,000, 10,000]", "000 has a leading zero"),
        ("env: {name: a, k: 0,5}", "the comma before 5"),
        ("env: {name: a, k:5}", "needs a space after the colon"),
        ("k: .5e3", "needs a digit before its point"),
        ("k: " + "9" * 5000, "is not a number"),
        ("k: \u22121", "typographic dash"),
        ("k: \u201clqr\u201d", "typographic quotes"),
        ("env:\n\u00a0\u00a0name: lqr", "invisible character|no-break space"),
        ("a: 1\nb:\u00a0c\nd: 2", "line 2: .*no-break space"),
        ("```yaml\na: 1\n```", "line 1: .*Markdown fence"),
        ("checkpoint: *.pt", "single quotes"),
        ("k: !!python/object/apply:os.getcwd []", "line 1: .*tag .*python/object"),
        ("k: !!binary AA==", "k: a bytes cannot be recorded"),
        ("a: 1\n---\nb: 2", "single document"),
        ("a: [1, 2\nb: 3", "line 2"),
        ("a: \x01", "is not YAML text"),
        ("a: " + "[" * 5000, "nesting is deeper than the limit of 32"),
        ("a: &a [*a]", "nesting is deeper"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(text)


def test_alias_expansion_is_limited():
    lines = ["a0: &a0 [1]"] + [f"a{k}: &a{k} [{f'*a{k - 1}, ' * 9}]" for k in range(1, 12)]
    with pytest.raises(InputError, match="values once aliases are expanded"):
        parse_yaml("\n".join(lines))


def test_file_size_is_limited(tmp_path):
    (tmp_path / "w").write_text("#" * (MAX_BYTES + 1))
    with pytest.raises(InputError, match="larger than the limit of 128 KiB"):
        read_yaml(tmp_path / "w")
