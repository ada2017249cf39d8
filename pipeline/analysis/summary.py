"""What `gradsweep summary` prints and `gradsweep run` ends with: advice, then a row per setting."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from ...tasks.stats.stopping import CERTAIN, LIMIT
from ...tasks.stats.verdict import INCONCLUSIVE
from ..errors import plain
from .axes import ITERATION, SEED, along_epochs, at_end, in_memory, is_numeric, measured
from .bias import LEVEL
from .comparison import IF_UNBIASED
from .findings import findings
from .pooling import pooled
from .regions import positions
from .seeds import median
from .sentences import headline, progress
from .training import RETURN, final_returns, with_interval
from .winner import crossovers, winner
from .wording import counted, label, listed, number, with_error

_MOST_ROWS = 40
_GAP = 2
_LONGEST_LABEL = 24
_STYLES = {"pathwise": "yellow", "score": "cyan", "hybrid": "green", "unclear": "dim"}
_STYLES |= {INCONCLUSIVE: "dim", "found": "bold red", "rare jump": "bold red"}


@dataclass(frozen=True)
class Column:
    """In a narrow terminal, the columns with the highest `rank` go first. Axes have rank 0."""

    header: str
    cells: list[str]
    numeric: bool
    rank: int

    @property
    def width(self) -> int:
        longest = min(max(map(cell_len, self.cells)), _LONGEST_LABEL)
        return max(longest, *map(cell_len, self.header.split("\n")))


def print_summary(dataset: xr.Dataset, console: Console | None = None) -> None:
    """Print medians over seeds, with as many columns as the terminal has room for."""
    console = console or Console()
    history = pooled(in_memory(along_epochs(dataset)))
    final = at_end(history)
    found = findings(final)
    name = plain(str(dataset.attrs.get("name") or ""))
    console.print(Text.assemble((f"{name}: " if name else "", "bold"), progress(history)))
    if not found["seeds"].any():
        return
    if paragraphs := headline(history, found):
        console.print("", *map(Text, paragraphs), sep="\n", style="bold")
    every = columns(history, found, _MOST_ROWS)
    shown = _fitting(every, console.width)
    console.print("", _table(shown), "")
    contest = list(crossovers(final, found["lead"]))
    if not contest and found["lead"].count():
        contest = list(winner(final, found))
    if contest:
        console.print(Text(" ".join(contest)))
    notes = caption(history, found, shown, _MOST_ROWS)
    if hidden := [column.header.replace("\n", " ") for column in every if column not in shown]:
        notes.append(f"A wider terminal also shows {listed(hidden, 4)}.")
    if "warnings" in history and (warned := _warned(history)):
        notes.append(f"The report lists the warnings of {counted(warned, 'cell')}.")
    if notes:
        console.print(Text(" ".join(notes), style="dim"))


def columns(history: xr.Dataset, found: xr.Dataset, most: int) -> list[Column]:
    """The axes, then every value that some row has."""
    seeds = found["seeds"]
    rows = _rows(seeds, most)

    def column(
        header: str, rank: int, array: xr.DataArray, write: Callable[[Any], str] = _number
    ) -> Column:
        values = array.broadcast_like(seeds).transpose(*seeds.dims).values
        cells = [write(values[tuple(row.values())]) or "-" for row in rows]
        return Column(header, cells, is_numeric(array), rank)

    lead, pvalue = found["lead"], found["bias_pvalue"]
    lower = xr.where(lead == 1, "pathwise", xr.where(lead == -1, "score", "unclear"))
    lower = xr.where(lead == IF_UNBIASED, "pathwise*", lower)
    bias = xr.where(found["biased"], "found", xr.where(pvalue < LEVEL, "suspect", "not seen"))
    # Infinity stands for a curvature that was measured but could not be trusted.
    curvature = found["curvature"].fillna(xr.where(found["curvature_tried"], np.inf, np.nan))
    table = [column(_header(str(axis)), 0, found[axis], label) for axis in seeds.dims]
    if (seeds < history.sizes[SEED]).any():
        table.append(column("seeds\ndone", 3, seeds, lambda n: f"{n}/{history.sizes[SEED]}"))
    if RETURN in history:
        options: Any = {"input_core_dims": [[SEED]], "vectorize": True, "output_dtypes": [object]}
        returns = xr.apply_ufunc(with_interval, final_returns(at_end(history)), **options)
        table.append(replace(column("final\nreturn", 1, returns, str), numeric=True))
    elif ITERATION in history.dims:
        first = median(measured(history.isel({ITERATION: 0}, drop=True), "loss"))
        table += [column("first\nloss", 2, first), column("last\nloss", 1, found["loss"])]
    # Without a measured step anywhere, the parabola's is the best that there is.
    searched = found["best_step"].notnull()
    falls = _with_errors(found, "best_gain").where(found["best_step"] > 0, "")
    table += [
        column(
            "best in\nlast window" if RETURN in history else "use", 1, found["recommended"], plain
        ),
        column("how\nsure", 2, _how_sure(found), str),
        column("step", 1, found["best_step"]),
        replace(column("fall in\nthe loss", 3, falls, str), numeric=True),
        column("best\nremedy", 4, found["best_remedy"], plain),
        replace(column("its\ncosine", 6, _with_errors(found, "cosine"), str), numeric=True),
        column("jump", 5, xr.where(found["jumps"], "yes", ""), str),
        column("lower\nerror", 7, lower.where(lead.notnull(), ""), str),
        column("pathwise\nbias", 8, bias.where(pvalue.notnull(), ""), str),
        column("score\nvariance", 9, found["score_variance"]),
        column("pathwise\nvariance", 9, found["pathwise_variance"]),
        column("curvature", 10, curvature, lambda c: "unresolved" if c == np.inf else _number(c)),
        column("predicted\nstep", 12 if searched.any() else 3, found["step_size"]),
    ]
    if ITERATION not in history.dims:
        table.append(column("loss", 11, found["loss"]))
    return [column for column in table if column.rank == 0 or set(column.cells) != {"-"}]


def _how_sure(found: xr.Dataset) -> xr.DataArray:
    """Of the recommendation. Each reason here outweighs those before it."""
    votes, voters = (found[name].astype(str).astype(object) for name in ("votes", "voters"))
    alone = xr.where(found["bounded"], "clear", "no bound")
    sure = xr.where(found["voters"] > 1, votes + "/" + voters + " seeds", alone)
    decided, stop = ~found["recommended"].isin(["", INCONCLUSIVE]), found["stop_reason"]
    sure = xr.where(decided, sure, "")
    # Seeds that are each certain of another estimator leave the setting in doubt.
    stopped = (stop != "") & (decided | (stop != CERTAIN))
    sure = xr.where(stopped, xr.where(stop == LIMIT, "at limit", stop), sure)
    return xr.where(found["rare_jump"], "rare jump", sure)  # type: ignore[no-any-return]


def _with_errors(found: xr.Dataset, name: str) -> xr.DataArray:
    texts: xr.DataArray = xr.apply_ufunc(
        with_error, found[name], found[f"{name}_se"], vectorize=True, output_dtypes=[object]
    )
    return texts.where(found[name].notnull(), "")


def caption(history: xr.Dataset, found: xr.Dataset, shown: list[Column], most: int) -> list[str]:
    notes = [f"Medians over {history.sizes[SEED]} seeds."] if history.sizes[SEED] > 1 else []
    if notes and RETURN in history:
        notes = [f"Apart from the return, {notes[0].lower()}"]
    if any("pathwise*" in column.cells for column in shown):
        notes.insert(0, "* If it is unbiased.")
    if ITERATION in history.dims:
        notes.append("Each value is the last that training measured.")
    if (rows := len(_rows(found["seeds"], most))) < (total := found["seeds"].size):
        notes.append(f"{rows} of {total:,} settings are shown; `summary --csv` writes all.")
    return notes


def _rows(seeds: xr.DataArray, most: int) -> list[dict[str, int]]:
    """Every setting, or an even sample of those that have results."""
    chosen = np.full(seeds.size, seeds.size <= most)
    if len(finished := np.flatnonzero(seeds.values)):
        chosen[finished[np.linspace(0, len(finished) - 1, most).astype(int)]] = True
    return list(positions(seeds.copy(data=chosen.reshape(seeds.shape))))


def _number(value: float) -> str:
    return "" if np.isnan(value) else number(value)


def _header(axis: str) -> str:
    return plain(axis).replace("_", "_\n", 1)


def _warned(history: xr.Dataset) -> int:
    warned = history["warnings"] != ""
    return int((warned.any(ITERATION) if ITERATION in warned.dims else warned).sum())


def _fitting(every: list[Column], width: int) -> list[Column]:
    """The axes, the estimator and the step always stay. Columns of one rank come or go together."""
    ranks = {0, 1}
    for rank in sorted({column.rank for column in every} - ranks):
        wanted = [column for column in every if column.rank in ranks | {rank}]
        if sum(column.width + _GAP for column in wanted) - _GAP <= width:
            ranks.add(rank)
    return [column for column in every if column.rank in ranks]


def _table(shown: list[Column]) -> Table:
    table = Table(box=None, padding=(0, _GAP // 2), pad_edge=False)
    for column in shown:
        justify: JustifyMethod = "right" if column.numeric else "left"
        table.add_column(
            Text(column.header), justify=justify, overflow="fold", max_width=column.width
        )
    for row in zip(*(column.cells for column in shown), strict=True):
        styles = (
            _STYLES.get(cell.rstrip("*"), "") if c.rank else ""
            for c, cell in zip(shown, row, strict=True)
        )
        table.add_row(*map(Text, row, styles))
    return table
