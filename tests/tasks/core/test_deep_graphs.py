"""A graph of any depth is freed. A crash would end pytest, so the rollouts get their own process.

They run on a small stack, which a few thousand nested calls would overflow.
"""

import subprocess
import sys

PROGRAM = """
import gc, threading, warnings
import torch, gradsweep

class Drift:
    action_size = 1
    def __init__(self, substeps):
        self.substeps = substeps
    def init(self, n, generator):
        return torch.ones(n, 1)
    def observe(self, x):
        return x
    def transition(self, x, action):
        x = x + 0.01 * action
        for _ in range(self.substeps):
            x = x * 0.9999
        return x, -x[:, 0] ** 2, x[:, 0] > 1e9

def window(substeps, horizon, finish):
    env, window = Drift(substeps), gradsweep.Window(policy)
    state = env.init(4, None)
    for _ in range(horizon):
        state, reward, done = env.transition(state, window.sample(state))
        window.record(reward, done)
    finish(window)
    del window, reward  # The user's state is the last to hold the graph.

def run():
    shape = {"horizon": 4, "trajectories": 4}
    gradsweep.analyze(Drift(1000), policy, backend="eager", curvature=[], check=False, **shape)
    gradsweep.diagnose(Drift(100), policy, horizon=40, trajectories=4)
    window(1000, 4, gradsweep.Window.backward)
    window(0, 1200, gradsweep.Window.clear)
    gc.collect()
    print("freed")

warnings.simplefilter("ignore")
policy = torch.nn.Linear(1, 1)
policy.weight.data.fill_(-0.5)
threading.stack_size(2**18)
thread = threading.Thread(target=run)
thread.start()
thread.join()
"""


def test_deep_rollouts_end_without_a_crash():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr
