"""Sizes that could never finish are refused at once."""

import pytest
from numerics import Springs, perceptron

import gradsweep


@pytest.mark.parametrize("entry", ["analyze", "prepare", "check", "diagnose", "train"])
@pytest.mark.parametrize(
    ("setting", "size"),
    [
        ("horizon", 10**9),
        ("warmup", 10**12),
        ("profile", 10**10),
        ("trace_probes", 10**9),
        ("eigenvalues", 10**9),
        ("trajectories", 10**12),
        ("max_trajectories", 10**15),
    ],
)
def test_the_refusal_names_the_setting_and_its_limit(entry, setting, size):
    with pytest.raises(ValueError, match=rf"(?s){setting}.*the limit is"):
        getattr(gradsweep, entry)(Springs(), perceptron(), **{setting: size})
