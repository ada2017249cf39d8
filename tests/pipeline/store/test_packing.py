import io
import json
from dataclasses import fields, is_dataclass

import numpy as np
import pytest
from sweeps import line_study, run

from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.packing import packed, unpacked
from gradsweep.tasks.spec.findings import Finding
from gradsweep.tasks.spec.results import Result


def through_a_file(value):
    np.savez(buffer := io.BytesIO(), allow_pickle=False, **packed(value))
    return unpacked(np.load(io.BytesIO(buffer.getvalue())))


def described(value):
    """Types and bits, all the way down."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, repr(value.tolist())
    if is_dataclass(value):
        return type(value), [described(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, dict):
        return [(described(key), described(item)) for key, item in value.items()]
    return type(value), [*map(described, value)] if isinstance(value, tuple | list) else repr(value)


def test_records_come_back_with_their_types_and_bits():
    values = {
        (True, False): [np.float32(0.1), np.float64("inf"), 0.1, float("nan"), None, 2**70],
        "arrays": (np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(["é", ""], object)),
        "failed": (Finding("cut gradient", "failed", "it is 0", rules_out="pathwise"),),
        "record": ["record", "os", "system", {}],
    }
    value = Result(values, {"estimator": ("a",), "set": frozenset([1])})
    assert described(through_a_file(value)) == described(value)


@pytest.mark.parametrize(
    "named", [("os", "getcwd"), ("gradsweep.tasks.spec.results", "dataclass")], ids=str
)
def test_nothing_but_our_records_is_built(named):
    with pytest.raises(TypeError, match="cannot hold"):
        unpacked({"_outline": np.array(json.dumps(["record", *named, {}]))})
    with pytest.raises(TypeError, match=r"cannot hold builtins\.complex"):
        packed([1j])


def test_a_growing_batch_saves_plain_arrays(tmp_path, one_worker):
    keys = {"estimators": ["score", "pathwise"], "keep_gradients": True, "clip": 1.0}
    run(line_study(tmp_path, max_trajectories=8, **keys), tmp_path / "store", one_worker)
    arrays = dict(np.load(io.BytesIO(Store(tmp_path / "store").get("training", ()))))
    assert arrays["_count"] == 8
    assert described(through_a_file(stats := unpacked(arrays))) == described(stats)
