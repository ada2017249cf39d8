import csv
import io

import numpy as np
import pandas as pd
import pytest
from known_results import known_results, stiffness_sweep
from rich.console import Console

from gradsweep.pipeline.analysis.summary import print_summary
from gradsweep.pipeline.analysis.table import tidy, write_csv

pytestmark = pytest.mark.filterwarnings("error")


def printed(results, width=80):
    file = io.StringIO()
    print_summary(results, Console(file=file, width=width))
    return file.getvalue()


def rows(text):
    return [line.split() for line in text.split("\n\n")[1].splitlines()[2:]]


def test_the_table_shows_medians_and_the_winner_in_80_columns():
    text = printed(stiffness_sweep(score=lambda a: 100 + 1e9 * (a.seed == 2)))
    assert max(map(len, text.splitlines())) <= 80
    assert [row[:5] for row in rows(text)[:3]] == [
        ["8", "10", "100", "4", "pathwise"],
        ["8", "100", "100", "40", "pathwise"],
        ["8", "1000", "100", "400", "score"],
    ]
    assert "A wider terminal also shows" in " ".join(text.split())


def test_a_wide_terminal_shows_everything():
    text = printed(stiffness_sweep(), width=120)
    assert " ".join(rows(text)[0]) == "8 10 1 100 4 pathwise not seen pathwise 4 0.5"
    assert "wider" not in text


def test_five_axes_keep_their_verdict():
    axes = {f"env_setting{k}": [1, 2] for k in range(5)}
    text = printed(known_results(axes))
    assert max(map(len, text.splitlines())) <= 80
    assert [row.count("pathwise") >= 1 for row in rows(text)] == [True] * 32


def test_zero_unresolved_and_missing_all_differ():
    results = known_results(
        {"k": [1, 2], "seed": [0]}, pathwise=0.0, curvature=np.nan, failed=lambda a: a.k == 2
    )
    done, failed = rows(printed(results, width=120))
    assert (done[4], done[-1]) == ("0", "unresolved")
    assert failed[:2] == ["2", "0/1"]
    assert set(failed[2:]) == {"-"}


def test_nothing_done_prints_only_the_count():
    assert printed(stiffness_sweep(pending=True)) == "known: 24 cells: 24 pending.\n"


def test_a_long_table_is_sampled():
    text = printed(known_results({"k": range(1, 501)}))
    assert [len(rows(text)), rows(text)[0][0], rows(text)[-1][0]] == [40, "1", "500"]
    assert "40 of 500 settings are shown" in " ".join(text.split())


def test_labels_are_neither_markup_nor_escape_codes():
    text = printed(known_results({"env": ["[/b]:smile:", "\x1b[2J"]}, name="[red]x"))
    assert text.startswith("[red]x: ")
    assert "[/b]:smile:" in text
    assert "\x1b" not in text


def test_csv_text_cannot_become_a_formula_and_numbers_stay_exact(tmp_path):
    labels = ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", "  =1", 'a,"b";=1\nc', "é 剛性"]
    results = known_results({"=env": labels}, loss=-1 / 3)
    results["warnings"] = "=env", labels
    write_csv(tidy(results), tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    assert header[0] == "'=env"
    expected = [f"'{text}" for text in labels[:6]] + labels[6:]
    assert [line[0] for line in lines[::3]] == expected
    assert [line[header.index("warnings")] for line in lines[::3]] == expected
    assert pd.read_csv(tmp_path / "out.csv")["loss"].eq(-1 / 3).all()
