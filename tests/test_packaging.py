import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHIPPED = ("data", "pipeline", "tasks", "workflows")


def test_pyproject_lists_every_package():
    """One that is missing works in an editable install and silently drops out of the wheel."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent.relative_to(ROOT) for top in SHIPPED for path in (ROOT / top).rglob("*.py")
    }
    assert sorted(listed) == sorted(
        ["gradsweep", *(".".join(["gradsweep", *f.parts]) for f in folders)]
    )


def test_the_lowest_pins_are_the_declared_bounds():
    """`.ci/lowest` runs the tests at these pins, with the same torch as every other test."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    jobqueue = [line for line in extras["test"] if line.startswith("dask-jobqueue")]
    declared = [line.partition(";")[0] for line in project["dependencies"] + extras["cuda"]]
    bounds = [x.replace(">=", "==") for x in declared + jobqueue if not x.startswith("torch>=")]
    constraints = (ROOT / ".ci/constraints.txt").read_text().splitlines()
    torch = [line for line in constraints if line.startswith("torch==")]
    assert sorted((ROOT / ".ci/lowest.txt").read_text().split()) == sorted(bounds + torch)


def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for top in SHIPPED:
        shutil.copytree(ROOT / top, source / top, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (
        "__init__.py",
        "__init__.pyi",
        "envs.py",
        "policies.py",
        "py.typed",
        "pyproject.toml",
        "README.md",
        "LICENSE",
    ):
        shutil.copy(ROOT / name, source)
    files = [path for top in SHIPPED for path in (source / top).rglob("*") if path.is_file()]
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("gradsweep-*.whl"))) as wheel:
        wheel.extractall(site)
    assert [f for f in files if not (site / "gradsweep" / f.relative_to(source)).exists()] == []

    script = f"""
import sys; sys.path.insert(0, {str(site)!r})
import gradsweep
small = ["sweep={{}}", "horizon=2", "trajectories=8", "check=false"]
result = gradsweep.run("quickstart", "store", overrides=small, progress=False)
print(result.status.item(), gradsweep.__file__)
"""
    (tmp_path / "unguarded.py").write_text(script)
    ended = subprocess.run(
        [sys.executable, "unguarded.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.stdout.strip() == f"done {site / 'gradsweep' / '__init__.py'}", ended.stderr
