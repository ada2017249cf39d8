"""`diagnose` and the quick checks on steps that are written in JAX."""

import pytest

import gradsweep
from benchmarks.problems.planted import guilty_lines, policy_for
from gradsweep.tasks.core import notices

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
pytest.importorskip("jax")
import jax_twins  # noqa: E402, F401 - makes XLA compile quickly

from benchmarks.problems import planted_jax as planted  # noqa: E402
from gradsweep.tasks.adapters.jax import jaxprs  # noqa: E402

SMALL = {"horizon": 14, "trajectories": 32}


@pytest.mark.parametrize(
    "kind",
    [
        *(planted.Massless, planted.NormAtRestInAScan, planted.DryFrictionInALoop),
        *(planted.FlatCosine, planted.HalfPrecision, planted.StoppedDrag),
    ],
)
def test_the_cause_and_the_line(kind):
    env = kind()
    (fault,) = gradsweep.diagnose(env, policy_for(env), **SMALL).findings
    assert (fault.cause, [fault.source]) == (env.cause, guilty_lines(env))
    assert env.when in (None, fault.step)


@pytest.mark.parametrize("kind", [planted.Chaos, planted.StiffChaos])
def test_smooth_chaos_is_an_explosion_and_nothing_else(kind):
    env = kind()
    findings = gradsweep.diagnose(env, policy_for(env), **SMALL).findings
    assert [fault.cause for fault in findings] == ["explosion"]
    analyzer = gradsweep.prepare(
        env, policy_for(env), curvature=[], estimators=["pathwise"], **SMALL
    )
    assert not analyzer().checks.item()


def test_the_replay_in_64_bits_keeps_the_random_numbers():
    diagnosis = gradsweep.diagnose(env := planted.Gusts(), policy_for(env), **SMALL)
    assert not diagnosis.findings
    assert not diagnosis.unchecked


@pytest.mark.parametrize("factor", [1.0, -1.0])
def test_an_engine_compiles_one_backward_pass_and_is_still_checked(factor, monkeypatch, caplog):
    class Engine(planted.Spring):
        def force(self, x, v, u, t):
            return super().force(x, v, planted.rescaled(u, factor), t)

    monkeypatch.setattr(jaxprs, "FEW_EQUATIONS", 0)
    monkeypatch.setattr(notices, "SILENT_SECONDS", 0.0)
    result = gradsweep.analyze(env := Engine(), policy_for(env), horizon=70, trajectories=16)
    assert ("off finite differences" in result.checks.item()) == (factor < 0)
    if factor > 0:
        assert caplog.text.count("compiling the rollout's backward pass") == 1
        assert "derivative of the simulator" not in caplog.text
        assert "second derivative" not in caplog.text
        assert result.curvature_method == "finite_difference"
