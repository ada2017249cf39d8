import csv
import io

import numpy as np
import pandas as pd
import pytest
from known_results import known_results, stiffness_sweep, with_remedies, with_steps
from rich.console import Console

from gradsweep.pipeline.analysis.summary import print_summary
from gradsweep.pipeline.analysis.table import tidy, write_csv

pytestmark = pytest.mark.filterwarnings("error")


def printed(results, width=80):
    file = io.StringIO()
    print_summary(results, Console(file=file, width=width))
    return file.getvalue()


def rows(text):
    return [line.split() for line in text.split("\n\n")[2].splitlines()[2:]]


def test_80_columns_lead_with_the_estimator_the_step_and_how_sure():
    results = with_remedies(with_steps(stiffness_sweep()), {"state_clip(3)": 0.95})
    results["recommended"].loc[8, 100, 2] = "score"
    text = printed(results)
    assert max(map(len, text.splitlines())) <= 80
    assert text.splitlines()[2].startswith("Use pathwise at env_stiffness=10, and score from ")
    assert [" ".join(row[:10]) for row in rows(text)[:3]] == [
        "8 10 pathwise 3/3 seeds 0.5 1.5 ± 0.05 state_clip(3)",
        "8 100 pathwise 2/3 seeds 0.5 1.5 ± 0.05 state_clip(3)",
        "8 1000 score 3/3 seeds 0.5 1.5 ± 0.05 state_clip(3)",
    ]
    assert "A wider terminal also shows" in " ".join(text.split())


def test_a_wide_terminal_shows_the_medians_of_everything():
    results = stiffness_sweep(score=lambda a: 100 + 1e9 * (a.seed == 2))
    text = printed(with_steps(results, 2), width=160)
    assert " ".join(rows(text)[0]) == (
        "8 10 pathwise 3/3 seeds 2 6 ± 0.2 pathwise not seen 100 4 4 0.5 1"
    )
    assert "wider" not in text


def test_a_stop_reason_and_a_rare_jump_say_how_sure():
    results = known_results({"k": range(5)}).assign(
        stop_reason=("k", ["", "certain", "close", "limit", "limit"]),
        jump=("k", ["", "", "", "sim.py:7", "sim.py:7"]),
        jump_crossings=("k", [np.nan, np.nan, np.nan, 6, 5]),
    )
    sure = [row[2] for row in rows(printed(results))]
    assert sure == ["clear", "certain", "close", "at", "rare"]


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
    assert done[-3:] == ["0", "unresolved", "1"]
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
