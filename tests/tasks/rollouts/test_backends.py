"""TF32 is off during an analysis, whichever of torch's switches turned it on."""

import subprocess
import sys

import pytest

# torch cannot return to its first state, so each case needs a process.
PROGRAM = """
import torch
from gradsweep.tasks.rollouts.backends import exact_arithmetic

matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
{setting}

def switches():
    return matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.enabled

before = switches()
with exact_arithmetic(torch.nn.GRU(1, 1)):
    assert "tf32" not in switches() and not cudnn.enabled, switches()
    assert {during}
assert switches() == before and before[0] == "tf32", switches()
"""


@pytest.mark.parametrize(
    ("setting", "during"),
    [
        ("matmul.allow_tf32 = True", "not matmul.allow_tf32 and not cudnn.allow_tf32"),
        ("matmul.fp32_precision = 'tf32'; cudnn.rnn.fp32_precision = 'ieee'", "True"),
    ],
)
def test_the_switches_are_off_only_for_a_while(setting, during):
    program = PROGRAM.format(setting=setting, during=during)
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
