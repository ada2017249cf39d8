import pytest
import torch
from sweeps import SIM, TINY, line_study, save

from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow.load import load_workflow

FACTORIES = """
def env(num_envs, device, horizon=0, dtype="mine", **others):
    return Line((num_envs, device, horizon, dtype, others, torch.rand(1).item()))

def policy(observation_size, action_size, horizon):
    module = torch.nn.Linear(observation_size, action_size)
    module.horizon = horizon
    return module

def load(policy, path):
    policy.w.data.fill_(float(open(path).read()))
"""


def built(folder, **keys):
    (folder / "sim.py").write_text(SIM + FACTORIES)
    return build(load_workflow(line_study(folder, **keys)).cell(0))


def test_factories_are_seeded_and_get_what_they_name(tmp_path):
    policy = {"name": "sim.py:policy", "horizon": 7}
    cell = built(tmp_path, env={"name": "sim.py:env"}, policy=policy, seed=3, device="cpu")
    torch.manual_seed(3)
    assert cell.env.gain == (8, "cpu", 1, "mine", {}, torch.rand(1).item())
    torch.manual_seed(3)
    assert torch.equal(cell.policy.weight, torch.nn.Linear(1, 1).weight)
    assert cell.policy.horizon == 7


def test_a_training_with_a_critic_gets_all_its_rows_in_one_simulator(tmp_path):
    keys = {"env": {"name": "sim.py:env"}, "trajectories": 300, "train": {"critic": True}}
    assert built(tmp_path, **keys).env.gain[0] == 300


def test_dtype_reaches_the_simulator_the_policy_and_the_value(tmp_path):
    keys = {"env": {"name": "sim.py:env"}, "value": "sim.py:policy", "dtype": "float64"}
    cell = built(tmp_path, **keys)
    assert {cell.env.gain[3], cell.policy.w.dtype, cell.value.weight.dtype} == {torch.float64}


def test_a_users_loader(tmp_path):
    (tmp_path / "weights.txt").write_text("2.5")
    cell = built(tmp_path, checkpoint={"path": "weights.txt", "loader": "sim.py:load"})
    assert cell.policy.w.item() == 2.5


def test_unpickling_is_opt_in(tmp_path):
    torch.save(torch.nn.Linear(1, 3), tmp_path / "actor.pt")
    with pytest.raises(ValueError, match="unpickle: true"):
        built(tmp_path, checkpoint="actor.pt")
    cell = built(tmp_path, checkpoint={"unpickle": True}, sweep={"checkpoint": ["actor.pt"]})
    assert cell.policy.out_features == 3


def test_a_policy_must_be_a_module(tmp_path):
    with pytest.raises(TypeError, match="must return a Module"):
        build(load_workflow(save(tmp_path, TINY | {"policy": "builtins:dict"})).cell(0))


def test_a_loader_that_returns_weights_is_refused(tmp_path):
    (tmp_path / "own.py").write_text("def load(policy, path): return {'w': 2.5}")
    with pytest.raises(TypeError, match="returned a dict"):
        built(tmp_path, checkpoint={"path": "own.py", "loader": "own.py:load"})


def test_the_workflow_can_set_an_entry_of_the_checkpoint_aside(tmp_path):
    weights = {name: x + 2 for name, x in built(tmp_path).policy.state_dict().items()}
    torch.save({"actor": weights, "goal": torch.ones(1)}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"ignore: \[goal\]"):
        built(tmp_path, checkpoint="a.pt")
    assert built(tmp_path, checkpoint={"path": "a.pt", "ignore": "goal"}).policy.w == weights["w"]
