import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsweep.pipeline.store.table import ResultTable
from gradsweep.tasks.spec.results import Result

NAMES = ["score", "pathwise", "ivw", "hybrid"]
rows = st.tuples(st.lists(st.sampled_from(NAMES), min_size=1, unique=True), st.integers(1, 3))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(rows, min_size=1, max_size=5))
def test_each_value_stands_under_its_own_label(layouts):
    table, expected = ResultTable(len(layouts) + 1), {}
    for row, (names, size) in enumerate(layouts):
        gradient = np.random.default_rng(row).normal(size=(len(names), size))
        expected |= {(row, names[e], p): value for (e, p), value in np.ndenumerate(gradient)}
        values = {"gradient": gradient, "estimator_note": names, "verdict": str(row)}
        table.put(row, Result(values, {"estimator": names}))
    result = table.result()
    union = result.labels["estimator"]
    found = {(r, union[e], p): x for (r, e, p), x in np.ndenumerate(result.values["gradient"])}
    assert {key: value for key, value in found.items() if not np.isnan(value)} == expected
    notes = [[name if name in names else "" for name in union] for names, _ in [*layouts, ([], 0)]]
    assert result.values["estimator_note"].tolist() == notes
    assert result.values["verdict"].tolist() == [*map(str, range(len(layouts))), ""]
