import numpy as np
import pytest
import torch
from sweeps import SIM, gains, line_study, run

import gradsweep

STATEFUL = """
class Stateful:
    num_actions = 1

    def __init__(self, num_envs, log, gain=1.0, random=False):
        self.num_envs, self.gain = num_envs, torch.rand(1).item() if random else gain
        self.log = log
        with open(log, "a") as file:
            print(gain, file=file)

    def close(self):
        open(self.log, "a").write("closed ")

    def __reduce__(self):
        raise TypeError("a simulator must never be pickled or copied")

    def reset(self):
        return torch.zeros(self.num_envs, 1)

    def step(self, action):
        return self.reset(), -self.gain * action[:, 0], torch.zeros(self.num_envs).bool(), {}

def careless(gain):
    if gain == 1:
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        raise ValueError("and it leaves a mess")
    return Line(torch.ones(1).element_size() * torch.is_grad_enabled())

class Hungry(Line):
    def __init__(self, room):
        super().__init__()
        self.room = room

    def transition(self, state, action):
        if len(state) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return state + action, -(state + action)[:, 0] ** 2, torch.zeros(len(state)).bool()
"""

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sim.py").write_text(SIM + STATEFUL)
    return tmp_path


def test_a_simulator_is_built_once_for_the_cells_that_share_it(folder, one_worker):
    env = {"name": "sim.py:Stateful", "log": str(folder / "log.txt")}
    sweep = {"seed": [0, 1], "sigma": [0.1, 0.2], "env.gain": [1, 2]}
    result = run(line_study(folder, env, sweep=sweep), folder / "store", one_worker)
    assert gains(result) == [[[1, 2]] * 2] * 2
    assert (folder / "log.txt").read_text().split() == ["1", "2", "closed", "closed"]


def test_a_simulator_that_draws_when_built_is_not_shared_between_seeds(folder, two_workers):
    env = {"name": "sim.py:Stateful", "log": str(folder / "log.txt"), "random": True, "num_envs": 4}
    study = line_study(folder, env, trajectories=24, block=8, sweep={"seed": [0, 1, 2]})
    drawn = [torch.rand(1, generator=torch.Generator().manual_seed(k)).item() for k in range(3)]
    result = run(study, folder / "store", two_workers)
    np.testing.assert_allclose(gains(result), drawn, rtol=1e-6)
    assert (result.trajectory_count == 24).all()


def test_one_cell_leaves_no_state_to_the_next(folder, one_worker):
    study = line_study(folder, {"name": "sim.py:careless"}, sweep={"env.gain": [1, 2]})
    assert gains(run(study, folder / "store", one_worker))[1] == 4


def test_a_module_that_sets_the_default_dtype_does_so_for_every_cell(folder, one_worker):
    (folder / "sim.py").write_text(f"{SIM}{STATEFUL}\ntorch.set_default_dtype(torch.float64)")
    study = line_study(folder, {"name": "sim.py:careless"}, sweep={"env.gain": [2, 3, 4, 5]})
    assert gains(run(study, folder / "store", one_worker)) == [8] * 4
    assert torch.get_default_dtype() == torch.float32


def test_a_lack_of_memory_is_retried_in_pieces_with_the_same_trajectories(folder, one_worker):
    keys = {"horizon": 3, "trajectories": 16, "keep_gradients": True, "curvature": ["pathwise"]}
    study = line_study(folder, {"name": "sim.py:Hungry"}, **keys, sweep={"env.room": [16, 4, 0]})
    result = run(study, folder / "store", one_worker)
    assert result.status.values.tolist() == ["done", "done", "failed"]
    assert result.error.values[2].startswith("OutOfMemoryError")
    for name in ("trajectory_loss", "pathwise_gradients", "variance", "curvature"):
        np.testing.assert_allclose(result[name][1], result[name][0], rtol=1e-5, err_msg=name)


def test_a_result_too_large_to_store_fails_before_any_simulation(folder, one_worker):
    policy = {"name": "mlp", "hidden": [1000, 1000]}
    keys = {"policy": policy, "trajectories": 1000, "block": 1000, "keep_gradients": True}
    run(line_study(folder, {"fault": "raise"}, **keys), folder / "store", one_worker)
    error = gradsweep.open_results(folder / "store").error.item()
    assert error.startswith("MemoryError: `score_gradients` takes 4.0 GB in this cell")


BUSY = """
import random
from concurrent.futures import ThreadPoolExecutor
from dask.sizeof import sizeof
from distributed.protocol.compression import byte_sample

class Gusty(Line):
    def transition(self, state, action):
        if self.gain:  # What Dask's threads do to each message.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(sizeof, list(range(100))).result()
                thread.submit(byte_sample, memoryview(bytes(1000)), 10, 5).result()
        return state, -random.random() * action[:, 0], torch.zeros(len(state)).bool()
"""


def test_dasks_threads_do_not_shift_a_simulators_random_numbers(tmp_path, two_workers):
    (tmp_path / "sim.py").write_text(SIM + BUSY)
    study = line_study(tmp_path, {"name": "sim.py:Gusty"}, horizon=5, sweep={"env.gain": [0, 1]})
    calm, busy = gains(run(study, tmp_path / "store", two_workers))
    assert calm == busy > 0


UNSEEDED = """
import numpy

class Unseeded(Constant):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.tensor(numpy.random.default_rng().normal(size=9)))
"""


def test_a_growing_cell_refuses_a_policy_that_cannot_be_built_again(tmp_path, one_worker):
    (tmp_path / "sim.py").write_text(SIM + UNSEEDED)
    keys = {"policy": "sim.py:Unseeded", "trajectories": 32, "max_trajectories": 64}
    with pytest.warns(gradsweep.GradsweepWarning, match="1 of 1 cells failed"):
        found = run(line_study(tmp_path, **keys), tmp_path / "store", one_worker)
    assert "the policy's `offset` differs each time that it is built" in found.error.item()
