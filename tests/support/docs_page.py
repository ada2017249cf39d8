"""Run the examples of one page of the manual here, in order: `python docs_page.py PAGE CACHE`.

A fence with `title="name"` is written to that file. Other `python` fences share one namespace.
In `sh` fences, the lines that start with `gradsweep` or `cd` are run.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt


class Fence(NamedTuple):
    language: str
    title: str | None
    text: str
    line: int


def fences(page):
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type == "fence":
            title = re.search(r'title="([^"]+)"', token.info)
            language = token.info.partition(" ")[0]
            yield Fence(language, title and title[1], token.content, token.map[0] + 1)


def run_page(page, cache):
    namespace = {"__name__": "__main__"}
    sys.path[0] = ""  # As in a user's shell: modules come from the working folder.
    for fence in fences(page):
        if fence.title:
            Path(fence.title).parent.mkdir(parents=True, exist_ok=True)
            Path(fence.title).write_text(fence.text, encoding="utf-8")
        elif fence.language == "python":
            exec(compile("\n" * fence.line + fence.text, page, "exec"), namespace)
        elif fence.language == "sh":
            for line in fence.text.replace("\\\n", "").splitlines():
                run_line(line.strip(), cache)


def run_line(line, cache):
    if not line.startswith(("gradsweep ", "cd ")):
        return
    match shlex.split(line, comments=True):
        case ["cd", folder]:
            with suppress(FileNotFoundError):  # The folder of a set-up command that is not run
                os.chdir(folder)
        case ["gradsweep", "run", name, "--store", store] if _fresh(name, store):
            # Several pages start from the same shipped study. All but the first resume a copy.
            if (cache / name).exists():
                shutil.copytree(cache / name, store)
            subprocess.run(line, shell=True, check=True)
            with suppress(OSError):
                Path(shutil.copytree(store, cache / f"{name}.{os.getpid()}")).rename(cache / name)
        case ["gradsweep", *_]:
            subprocess.run(line, shell=True, check=True)


def _fresh(name, store):
    return name.isidentifier() and not os.path.exists(name) and not os.path.exists(store)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), Path(sys.argv[2]))
