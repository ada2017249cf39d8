from collections import UserDict, UserList
from pathlib import Path

import numpy as np
import pytest
from sweeps import TINY, line_study, save

from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.workflow.load import load_workflow, shipped
from gradsweep.pipeline.workflow.schema import CellSpec, Checkpoint, Header
from gradsweep.pipeline.workflow.size import repays_compiling


def axes(workflow):
    return {axis.key: axis.values for axis in workflow.axes}


def test_cells_are_the_product_of_the_axes():
    sweep = {"horizon": (4, 8), "env.stiffness": np.array([10.0, 20.0]), "seed": range(3)}
    workflow = load_workflow(TINY | {"env": "pushing", "sweep": sweep})
    cells = list(workflow.cells())
    assert len(workflow) == len(cells) == 12
    assert cells[7] == workflow.cell(7)
    assert cells[7].label == "horizon=8, env.stiffness=10.0, seed=1"
    assert (cells[7].settings.horizon, cells[7].settings.seed) == (8, 1)
    assert cells[7].factories["env"].arguments == {"stiffness": 10.0}


def test_a_finer_axis_applies_on_top_of_a_wider_one():
    sweep = {"env.stiffness": [5], "env": ["pushing", {"name": "hopper", "stiffness": 1}]}
    cells = load_workflow(TINY | {"sweep": sweep}).cells()
    assert [cell.factories["env"].arguments for cell in cells] == [{"stiffness": 5}] * 2


def test_exponents_reach_a_users_factory_as_floats(tmp_path):
    path = line_study(tmp_path)
    path.write_text("env: sim.py:Line\npolicy: linear\nsweep:\n  env.gain: [1e-3, 1.0e3, 0.01]")
    found = [cell.factories["env"].arguments["gain"] for cell in load_workflow(path).cells()]
    assert found == [0.001, 1000.0, 0.01]
    assert set(map(type, found)) == {float}


@pytest.mark.parametrize(
    ("key", "given", "values"),
    [
        ("env.stiffness", {"log": [10, 10_000], "points": 4}, [10, 100, 1000, 10_000]),
        ("sigma", {"log": [1e-3, 1e-1], "points": 3}, [0.001, 0.01, 0.1]),
        ("sigma", {"linear": [0.1, 0.4], "points": 4}, [0.1, 0.2, 0.3, 0.4]),
        ("reward_scale", {"linear": [-0.1, 0.2], "points": 4}, [-0.1, 0.0, 0.1, 0.2]),
        ("seed", {"linear": [0, 3], "points": 4}, [0, 1, 2, 3]),
        ("trajectories", [1e2, 1e3], [100, 1000]),
    ],
)
def test_axis_values(key, given, values):
    found = axes(load_workflow(TINY | {"env": "pushing", "sweep": {key: given}}))[key]
    assert (found, list(map(type, found))) == (values, list(map(type, values)))


def test_dimensions_avoid_the_names_of_results():
    sweep = {"curvature": [[], "score"], "direction": ["score"], "env.name": ["lqr"], "seed": [0]}
    dimensions = [axis.dimension for axis in load_workflow(TINY | {"sweep": sweep}).axes]
    assert dimensions == ["curvature_setting", "direction_setting", "env_name", "seed"]


def test_overrides():
    study = TINY | {"env": "pushing", "sweep": {"seed": [0, 1], "horizon": [2, 4]}}
    changes = ["horizon=9", "env.stiffness=1e3", "sweep.env.damping=[0.5, 1]", "sigma = 1e-2"]
    workflow = load_workflow(study, changes)
    assert axes(workflow) == {"seed": [0, 1], "env.damping": [0.5, 1]}
    cell = workflow.cell(0)
    assert (cell.settings.horizon, cell.settings.sigma) == (9, 0.01)
    assert cell.factories["env"].arguments == {"stiffness": 1000.0, "damping": 0.5}
    assert study["env"] == "pushing"
    with pytest.raises(InputError, match="--set horizon: needs the form key=value"):
        load_workflow(study, ["horizon"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"horizn": 4}, "horizn: unknown key; did you mean 'horizon'"),
        ({"Sweep": {}}, "Sweep: unknown key; did you mean 'sweep'"),
        ({"env.size": 2}, "env.size: a dotted key belongs under `sweep`"),
        ({"horizon": 0}, "horizon: must be greater than or equal to 1, found 0"),
        ({"horizon": True}, "horizon: needs a number"),
        ({"horizon": None}, "horizon: .*found nothing"),
        ({"horizon": [4, 8]}, "horizon: .*put the key under `sweep`"),
        ({"timeout": -1}, "timeout: must be greater than 0"),
        ({"estimators": ["Score"]}, "estimators: 'Score' is not known; did you mean 'score'"),
        ({"device": "gpu"}, "device: 'gpu' is not known"),
        ({"env": "Pushing"}, "env: 'Pushing' is not a built-in; did you mean 'pushing'"),
        ({"env": {"size": 2}}, "env: needs a `name`"),
        ({"env": "sim.py"}, "env: .*file.py:factory"),
        ({"env": "sin.py:Line"}, "env: there is no file .*did you mean 'sim.py'"),
        ({"env": "sim.py:Lime"}, "env: sim has no 'Lime'; did you mean 'Line'"),
        ({"env": "no_such_package:make"}, "env: importing no_such_package raised ModuleNotFound"),
        ({"env": {"name": "sim.py:Line", "gian": 2}}, "env.gian: Line .*did you mean 'gain'"),
        ({"policy": {"name": "mlp", "hiden": []}}, "policy.hiden: .*did you mean 'hidden'"),
        (
            {"policy": "mlp", "sweep": {"policy.activation": ["elu", "TANH"]}},
            "policy.activation: 'TANH' is not known; did you mean 'tanh'",
        ),
        ({"checkpoint": "lost.pt"}, "checkpoint: there is no file"),
        ({"checkpoint": {"pth": "x"}}, "checkpoint.pth: unknown key; did you mean 'path'"),
        ({"train": {"iteration": 3}}, "train.iteration: unknown key; did you mean 'iterations'"),
        ({"train": {"critic": True}, "warmup": 3}, "train: .* critic takes no `warmup`"),
        ({"train": {"optimizer": "adm"}}, "train.optimizer: .*adam"),
        ({"train": {"optimizer": {"name": "sgd", "rate": 1}}}, "train.optimizer.rate: "),
        ({"sweep": ["seed"]}, "sweep: needs keys and values"),
        ({"sweep": {"seed": []}}, "sweep.seed: has no values; add one, or remove the axis"),
        ({"sweep": {"seed": None}}, "sweep.seed: has no values"),
        ({"sweep": {"seed": 3}}, r"sweep.seed: needs a list or a range, found 3; write \[3\]"),
        ({"sweep": {"seed": [1, 2, 1.0]}}, "sweep.seed: 1.0 is given twice; keep one"),
        ({"sweep": {"seed": [1, None]}}, "sweep.seed: .*found nothing"),
        ({"sweep": {"sede": [1]}}, "sweep.sede: unknown key; did you mean 'seed'"),
        ({"sweep": {"gain": [1]}}, "sweep.gain: .*env.gain"),
        ({"sweep": {"env.gian": [1]}}, "env.gian: .*did you mean 'gain'"),
        ({"sweep": {"env.name": ["sim.py:Line", "lqq"]}}, "did you mean 'lqr'"),
        ({"sweep": {"env.gain": [1, "2.5"]}}, "env.gain: '2.5' is text; write it without quotes"),
        ({"sweep": {"timeout": [1]}}, "sweep.timeout: .*cannot be an axis"),
        ({"sweep": {"train": [{}, None]}}, "sweep.train: cells must all train"),
        ({"sweep": {"sigma": {"log": [0, 1], "points": 3}}}, "needs positive ends"),
        ({"sweep": {"sigma": {"lineer": [1, 2], "points": 3}}}, "did you mean 'linear'"),
        ({"sweep": {"sigma": {"linear": [1, 2]}}}, "a range is"),
        ({"sweep": {"horizon": {"linear": [1, 2], "points": 3}}}, "sweep.horizon: .*found 1.5"),
        ({"sweep": {"checkpoint": "runs/*.pt"}}, "sweep.checkpoint: no file in .* matches"),
        ({"sweep": {"seed": {"linear": [0, 1], "points": 10**12}}}, "from 2 to 100,000"),
        (
            {"sweep": {key: list(range(2, 200)) for key in ("seed", "horizon", "block")}},
            "7,762,392 cells; the limit is 1,000,000",
        ),
        ({"horizon": 10**9}, "GiB of memory; the limit is 256 GiB"),
        ({"trajectories": 10**12}, "blocks; the limit is 100,000"),
        ({"warmup": 10**12}, "warmup: .* the limit is 256 GiB"),
        ({"profile": 10**10}, "profile: .* the limit is 100,000"),
        ({"max_trajectories": 10**15}, "max_trajectories: .* the limit is 100,000"),
        ({"sweep": {"trajectories": [8, 10**6], "block": [256, 2]}}, "500,000 blocks"),
        ({"train": {"iterations": 10**9}}, "too many to hold in memory"),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_fix(tmp_path, change, message):
    path = line_study(tmp_path)
    save(tmp_path, TINY | {"env": "sim.py:Line"} | change)
    with pytest.raises(InputError, match=message) as caught:
        load_workflow(path)
    assert str(caught.value).startswith(f"{path}: ")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is empty"), ("- env", "holds"), ("policy: mlp", "env: this key is required")],
)
def test_files_that_are_no_workflow(tmp_path, text, message):
    (tmp_path / "w.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_workflow(tmp_path / "w.yaml")


def test_objects_are_refused():
    with pytest.raises(InputError, match=r"env: a function cannot be recorded.*file.py:factory"):
        load_workflow(TINY | {"env": lambda: None})


def test_remote_workers_may_have_packages_that_the_client_lacks():
    cell = load_workflow(TINY | {"env": "only_there.sims:make"}, remote=True).cell(0)
    assert cell.factories["env"].target == "only_there.sims:make"


def test_shipped_workflows_load_by_name():
    assert len(load_workflow("quickstart")) >= 12
    assert shipped()["quickstart"].is_file()
    with pytest.raises(InputError, match="did you mean 'quickstart'"):
        load_workflow("quikstart")


def test_compiling_must_be_repaid_by_each_shape():
    study = TINY | {"env": "pushing", "policy": "mlp", "horizon": 128, "trajectories": 1024}
    assert not repays_compiling(load_workflow("quickstart"))
    assert repays_compiling(load_workflow(study | {"sweep": {"env.stiffness": range(1, 201)}}))
    widths = [[width] for width in range(1, 201)]
    assert not repays_compiling(load_workflow(study | {"sweep": {"policy.hidden": widths}}))
    assert repays_compiling(load_workflow(study | {"train": {"iterations": 200}}))


def test_every_key_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "workflows.md").read_text()
    for model in (CellSpec, Header, Checkpoint):
        assert [key for key in model.model_fields if f"`{key}`" not in page] == []


def test_a_sweep_is_refused_at_the_axis_that_makes_it_too_large():
    sweep = {f"env.a{k}": {"linear": [0, 1], "points": 100_000} for k in range(2000)}
    with pytest.raises(InputError, match="at least 10,000,000,000 cells; the limit"):
        load_workflow(TINY | {"sweep": sweep})


def test_hydras_containers_are_neither_dicts_nor_lists():
    class Config(UserDict):
        def __getattr__(self, name):
            return None

    study = Config(TINY | {"policy": Config(name="mlp", hidden=UserList([3]))})
    workflow = load_workflow(study | {"sweep": Config(seed=UserList([0, 1]))})
    assert axes(workflow) == {"seed": [0, 1]}
    assert type(workflow.cell(0).factories["policy"].arguments["hidden"]) is list


def test_an_override_is_never_hidden_by_an_axis(tmp_path):
    study = {"env": "pendulum", "sweep": {"policy": ["mlp", {"name": "mlp", "hidden": [3]}]}}
    cells = load_workflow(study, ["policy.activation=relu"]).cells()
    assert [cell.factories["policy"].arguments["activation"] for cell in cells] == ["relu"] * 2
    for name in "ab":
        (tmp_path / name).write_text(name)
    study = {"env": "pendulum", "policy": "mlp", "sweep": {"checkpoint": [tmp_path / "a"]}}
    (cell,) = load_workflow(study, [f"checkpoint.path={tmp_path / 'b'}"]).cells()
    assert cell.checkpoint.read() == b"b"


def test_an_argument_that_an_axis_would_replace_is_refused():
    study = {"env": "pendulum", "policy": {"name": "mlp", "hidden": [3]}}
    with pytest.raises(InputError, match=r"policy\.hidden: has no effect"):
        load_workflow(study | {"sweep": {"policy": ["mlp", "linear"]}})
    assert len(load_workflow(study, ["sweep.policy=[mlp, linear]"])) == 2


def test_an_axis_over_a_nested_section_loses_no_argument():
    sweep = {"sweep": {"train.optimizer": ["adam", "sgd"]}}
    with pytest.raises(InputError, match=r"train\.optimizer\.lr: has no effect"):
        load_workflow(TINY | sweep | {"train": {"optimizer": {"name": "adam", "lr": 0.5}}})
    cells = load_workflow(TINY | sweep, ["train.optimizer.lr=0.5"]).cells()
    assert [cell.train.optimizer for cell in cells] == [
        {"name": "adam", "lr": 0.5},
        {"name": "sgd", "lr": 0.5},
    ]


@pytest.mark.parametrize(
    "keys",
    [
        {"policy": {"name": "mlp", "std": "free"}, "sigma": 0.3},
        {"policy": "categorical", "sweep": {"sigma": [0.1, 0.2]}},
        {"policy": "mlp", "sigma": 0.1, "sweep": {"policy.std": ["fixed", "state"]}},
        {"sigma": 0.1, "sweep": {"policy": ["linear", "mineral"]}},
    ],
)
def test_a_sigma_beside_a_built_in_policys_own_noise_is_refused(keys):
    with pytest.raises(InputError, match="`sigma` would have no effect, since the policy"):
        load_workflow({"env": "pendulum"} | keys)
