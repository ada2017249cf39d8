"""TF32 is off during an analysis, whichever of torch's switches turned it on."""

import subprocess
import sys

import pytest

# torch cannot return to its first state, so each case needs a process.
PROGRAM = """
import torch
from gradsweep.tasks.core.flags import exact_arithmetic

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


# Each setting runs in a fork. Changing the root switch afterwards shows which switches follow it.
RESTORED = """
import os, sys, torch
from gradsweep.tasks.core.flags import exact_arithmetic

b = torch.backends
leaves = [b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn, b.cudnn.conv, b.cudnn.rnn]

def old(read):
    try:
        return read()
    except RuntimeError:
        return "contradicted"

def switches():
    reads = [lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32]
    found = [old(read) for read in (*reads, torch.get_float32_matmul_precision)]
    found += [x.fp32_precision for x in (b, b.cudnn, b.mkldnn, *leaves)]
    root = b.fp32_precision
    for b.fp32_precision in ("none", "ieee", root):
        found += [x.fp32_precision for x in (b.cudnn, b.mkldnn, *leaves[:followed])]
    return found

for setting in sys.argv[1:]:
    if os.fork():
        assert os.wait()[1] == 0, setting
        continue
    # An old matmul switch alone costs cuDNN's switches their first state; see `full_float32`.
    followed = 4 if setting.endswith("# old") else 6
    exec(setting)
    before = switches()
    with exact_arithmetic(torch.nn.Linear(1, 1)):
        used = leaves if setting else leaves[:4]
        assert all(x.fp32_precision in ("ieee", "none") for x in used)
    assert switches() == before, (before, switches())
    os._exit(0)
"""


def test_every_switch_is_restored_with_what_it_inherits():
    settings = [
        "",
        "b.fp32_precision = 'tf32'",
        "b.fp32_precision = 'bf16'",
        "b.cudnn.fp32_precision = 'tf32'",
        "b.cuda.matmul.allow_tf32 = True  # old",
        "torch.set_float32_matmul_precision('medium')  # old",
        "b.cuda.matmul.allow_tf32 = b.cudnn.allow_tf32 = True",
        "b.cudnn.allow_tf32 = True; b.fp32_precision = 'tf32'",
        "b.cudnn.allow_tf32 = False; b.cudnn.conv.fp32_precision = 'tf32'",
        "b.cudnn.allow_tf32 = False; b.mkldnn.set_flags(_fp32_precision='bf16')",
        "b.cudnn.rnn.fp32_precision = 'tf32'; b.mkldnn.conv.fp32_precision = 'bf16'",
    ]
    command = [sys.executable, "-c", RESTORED, *settings]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
