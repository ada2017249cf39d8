"""The manual's examples run as written. `support/docs_page.py` says which fences are run."""

import os
import re
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import docs_page
import pytest
from markdown_it import MarkdownIt

from gradsweep.tasks.spec.results import VARIABLES
from gradsweep.tasks.spec.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shipped-stores"
    folder.mkdir(exist_ok=True)
    return folder


def run_page(page, folder, cache):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return subprocess.run(
        [sys.executable, docs_page.__file__, page, cache],
        cwd=folder,
        env=os.environ | {"PATH": path, "MPLBACKEND": "agg"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )


@pytest.mark.end_to_end
@each_page
def test_examples_run(page, tmp_path, cache):
    ran = run_page(page, tmp_path, cache)
    assert ran.returncode == 0, ran.stdout[-6000:]


@pytest.mark.parametrize(
    ("last", "complaint"),
    [
        ("```python\nassert total == 0, total\n```", "AssertionError: 3"),
        ("```sh\ngradsweep summary \\\n  --no-such-flag\n```", "No such option"),
    ],
)
def test_a_broken_example_fails(last, complaint, tmp_path, cache):
    written = '```python title="two.py"\nTWO = 2\n```'
    used = "```python\nfrom two import TWO\ntotal = TWO + 1\n```"
    (page := tmp_path / "page.md").write_text("\n".join([written, used, last]))
    ran = run_page(page, tmp_path, cache)
    assert ran.returncode == 1
    assert complaint in ran.stdout


@each_page
def test_no_example_escapes_under_another_name(page):
    languages = {fence.language for fence in docs_page.fences(page)}
    assert languages.isdisjoint({"", "bash", "shell", "py", "python3", "pycon"})


@each_page
def test_links_lead_somewhere(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    inline = [token for block in blocks for token in block.children or ()]
    for target in filter(None, (t.attrs.get("href") or t.attrs.get("src") for t in inline)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            file = page.parent / name if name else page
            assert file.exists(), target
            assert not anchor or anchor in anchors(file), target


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_setting_and_result_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [
        name for name in (*Settings.model_fields, *VARIABLES) if f"`{name}`" not in manual
    ] == []


def test_the_reference_is_that_of_the_docstrings():
    written = runpy.run_path(ROOT / "docs/reference.py")["page"]()
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == written, (
        "run python docs/reference.py"
    )
