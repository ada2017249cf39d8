"""A lowered program's kernels: its values, its adjoint and its jet. Each is compiled on first use.

Ports are named by a prefix and the position of an input or an output:

| Of input k | Of output k |                                                          |
|------------|-------------|----------------------------------------------------------|
| `x{k}`     | `y{k}`      | The value                                                |
| `gx{k}`    | `gy{k}`     | The cotangent                                            |
| `hx{k}`    | `hy{k}`     | Whether it has one, where autograd would not give `None` |
| `dx{k}`    | `dy{k}`     | The first derivative along the direction                 |
| `ddx{k}`   | `ddy{k}`    | The second                                               |

On a CPU, `values` leaves its activations for `adjoint` in the ports `a{k}`. For a function with
weights they are all that the adjoint reads. For a simulator they are only its loops' carries, since
computing the rest again costs less than keeping it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...spec.errors import UnsupportedError
from ..expansion import decomposed
from ..program import Program, TensorType, collector_paused, slots_in
from .derivatives import Cotangent, Jets, Seed, adjoint
from .emitter import Ahead
from .graph import (
    LOOP_RESULTS,
    Address,
    Node,
    ancestors,
    literal,
    load,
    loop_of,
    reads_weights,
    spread,
    substituted,
    zeros,
)
from .kernel import NativeKernel, Stage, Target, records
from .lowered import Lowered
from .lowering import RULES, lower
from .scalars import scalarized

# A graph with no loop and fewer entries than this takes little time in any form.
INTRICATE = 1000
# With more scalar operations than this, the adjoint and the jet would take too long to compile.
MOST_SCALARS = 20_000


class Function:
    """The arguments are those of `lower`. `real` is the main float, which sets the lanes.

    Nothing depends on derivatives in the `still` inputs, or of the `unread` outputs. The adjoint
    adds to the cotangents that the `summed` inputs already have. Nothing is taken for granted
    about the entries of the `learned` constants.
    """

    @collector_paused()
    def __init__(
        self,
        program: Program,
        rows: int,
        weights: int,
        constants: Sequence[Tensor],
        real: torch.dtype,
        *,
        still: Collection[int] = (),
        unread: Collection[int] = (),
        summed: Collection[int] = (),
        learned: Collection[int] = (),
    ) -> None:
        self.program, self.rows, self.real, self.summed = program, rows, real, summed
        arguments = program.arguments[: len(program.arguments) - len(constants)]
        if len(devices := {program.layouts[x].device for x in arguments}) > 1:
            raise UnsupportedError("its state lies on several devices")
        self.target, constants = Target(real, *devices), _on_host(constants)
        self.expanded = decomposed(program, RULES)
        """Autograd has a second derivative of this, which it lacks for `cdist`, say."""
        with torch.device("cpu"):
            self.lowered = lower(_for_host(self.expanded), rows, weights, constants, learned)
        self.inputs = _differentiable(self.lowered.inputs, still)
        self.outputs = _differentiable(self.lowered.outputs, unread)
        self.input_types = [
            program.layouts[x] for x in program.arguments[: len(self.lowered.inputs)]
        ]
        slots = program.arguments[len(self.input_types) :][:weights]
        self.weight_types = [program.layouts[x] for x in slots]
        self.output_types = [program.layouts[x] for x in slots_in(program.outputs)]
        self.known = None if weights else _known_if_scalarized(self.lowered, constants)
        """What the kernels take for granted about the constants, if they are `scalarized`."""

    def fits(self, constants: Sequence[Tensor]) -> bool:
        """Whether the kernels serve these constants too."""
        constants = _on_host(constants)
        return self.lowered.fits(constants) and (
            self.known is None or self.known == self.lowered.simple_entries(constants)
        )

    def tables(self, constants: Sequence[Tensor]) -> dict[str, Tensor]:
        """The ports that hold the constants."""
        tables, target = self.lowered.tables(_on_host(constants)), self.target
        return {
            name: (x if x.ndim == 1 else target.in_lanes(x)).to(target.device)
            for name, x in tables.items()
        }

    def require_fit(
        self,
        arrays: Sequence[Tensor],
        types: Sequence[TensorType],
        weights: Sequence[Tensor],
        leading: Sequence[int],
    ) -> None:
        """The C trusts every size. `leading` stands in the place of the recorded rows."""
        expected = [((*leading, *x.shape[1:]), x.dtype) for x in types]
        expected += [x[:2] for x in self.weight_types if weights]
        if [(x.shape, x.dtype) for x in (*arrays, *weights)] != expected:
            raise UnsupportedError("the arrays differ from those that were recorded")

    @contextmanager
    def watching_faults(self, steps: int, rows: int) -> Iterator[dict[str, Tensor]]:
        """Ports for `values` or `jet`. If torch would have raised an error in a row, the pass is
        declined, so that the user's own code runs and raises it."""
        if self.lowered.fault is None:
            yield {}
            return
        shape = steps, 1, self.target.padded(rows)
        faults = torch.zeros(shape, dtype=torch.int32, device=self.target.device)
        yield {"fault": faults}
        if found := int(faults[..., :rows].max()):
            raise UnsupportedError(self.lowered.errors[found - 1])

    @cached_property
    def activations(self) -> dict[Node, str]:
        """The port of each value that a backward pass reads, to the inputs or to the weights."""
        if self.target.on_gpu:
            return {}
        kept = self._of_layers() if self.weight_types else self._of_loops()
        return {x: f"a{k}" for k, x in enumerate(dict.fromkeys(kept))}

    def _of_layers(self) -> list[Node]:
        found = adjoint(self.seeds(), self.inputs.values(), weights=True)
        layers = list(filter(reads_weights, found))
        kept = [y for x in layers for y in x.args]
        forward = set(ancestors([*self.outputs.values(), *kept]))
        ends = [found[x].value for x in (*self.inputs.values(), *layers) if x in found]
        read = [y for x in ancestors(ends) if x not in forward for y in x.args]
        return kept + [x for x in read if x in forward and x.args]

    def _of_loops(self) -> list[Node]:
        """The results of the outermost loops, which the adjoint then need not run forward."""
        nodes = ancestors(self._cotangents.values())
        loops = {x: loop_of(x) for x in nodes if x.op in LOOP_RESULTS}
        return [x for x, loop in loops.items() if not (loop.parent or loop.backwards)]

    @cached_property
    def _cotangents(self) -> dict[str, Node]:
        earlier = [Seed(x, given("x", k, x)) for k, x in self.inputs.items() if k in self.summed]
        found = adjoint(self.seeds() + earlier, self.inputs.values())
        return self.cotangent_stores(found, self.inputs)

    @cached_property
    def values(self) -> NativeKernel:
        stores = self._values() | {port: x for x, port in self.activations.items()}
        kept = self.activations.values()
        return NativeKernel(
            stores, self.target, self._ahead(1), self.known, exact=True, records=kept
        )

    @cached_property
    def adjoint(self) -> NativeKernel:
        return self.backward_kernel(self._cotangents)

    def adjoint_stage(self, ports: Mapping[str, Tensor]) -> Stage:
        """Activations that `ports` lacks are computed again, just before they are read."""
        if ports.keys() >= {*self.activations.values()}:
            return self.adjoint.bind(ports)
        ports = {**ports, **records(self.activations, self.real)}
        return self.adjoint.bind(ports, before=self.values.bind(ports))

    def backward_kernel(self, stores: dict[str, Node]) -> NativeKernel:
        """One that reads the activations from their ports."""
        loads = {x: load(port, x.dtype, x.size) for x, port in self.activations.items()}
        nodes = substituted(list(stores.values()), loads)
        stores = dict(zip(stores, nodes, strict=True))
        kept = self.activations.values()
        return NativeKernel(stores, self.target, self._ahead(-1), self.known, records=kept)

    @cached_property
    def jet(self) -> NativeKernel:
        known = {
            x: (load(f"dx{k}", x.dtype, x.size), load(f"ddx{k}", x.dtype, x.size))
            for k, x in self.inputs.items()
        }
        jets, stores = Jets(known, self.outputs.values()), self._values()
        for k, y in self.outputs.items():
            stores[f"dy{k}"] = jets.first[y] or zeros(y)
            stores[f"ddy{k}"] = jets.second[y] or zeros(y)
        return NativeKernel(stores, self.target, known=self.known)

    def seeds(self) -> list[Seed]:
        bystanders = self.lowered.bystanders
        return [Seed(y, given("y", k, y), bystanders[k]) for k, y in self.outputs.items()]

    def cotangent_stores(
        self, found: dict[Node, Cotangent], inputs: Collection[int]
    ) -> dict[str, Node]:
        stores = {}
        for k in inputs:
            x = self.inputs[k]
            stores[f"gx{k}"] = spread(found[x].or_zero, x.size) if x in found else zeros(x)
            stores[f"hx{k}"] = found[x].present if x in found else literal(False, torch.bool)
        return stores

    def _ahead(self, steps: int) -> Ahead | None:
        """The first activation starts a step's record of them all."""
        return Ahead("a0", steps) if self.weight_types and self.activations else None

    def _values(self) -> dict[str, Node | None]:
        outputs = {f"y{k}": y for k, y in enumerate(self.lowered.outputs)}
        return outputs | {"fault": self.lowered.fault}


def flat(tensors: Sequence[Tensor]) -> Tensor:
    """As a shared buffer."""
    with torch.no_grad():
        return torch.cat([x.flatten() for x in tensors])


def given(side: str, k: int, like: Node) -> Cotangent:
    """The cotangent that the ports of an input or an output hold."""
    present = load(f"h{side}{k}", torch.bool)
    return Cotangent(load(f"g{side}{k}", like.dtype, like.size), frozenset([present]))


def _for_host(program: Program) -> Program:
    """Lowering reads the constants, so all that follows from them alone is computed on the CPU."""
    operations = [
        replace(x, kwargs=x.kwargs | {"device": torch.device("cpu")}) if "device" in x.kwargs else x
        for x in program.operations
    ]
    return replace(program, operations=tuple(operations))


def _on_host(constants: Sequence[Tensor]) -> list[Tensor]:
    """With one copy for each type, since each copy waits for the GPU."""
    found = list(constants)
    for dtype in {x.dtype for x in constants if x.is_cuda}:
        own = {k: x for k, x in enumerate(constants) if x.is_cuda and x.dtype == dtype}
        parts = flat([*own.values()]).cpu().split([x.numel() for x in own.values()])
        for (k, x), part in zip(own.items(), parts, strict=True):
            found[k] = part.view(x.shape)
    return found


def _known_if_scalarized(
    lowered: Lowered, constants: Sequence[Tensor]
) -> dict[Address, float] | None:
    outputs = {str(k): x for k, x in enumerate(lowered.outputs) if x}
    nodes = ancestors(outputs.values())
    entries = sum(x.size for x in nodes)
    if entries > 20 * MOST_SCALARS or (entries < INTRICATE and all(x.op != "carry" for x in nodes)):
        return None
    known = lowered.simple_entries(constants)
    if entries > MOST_SCALARS:
        stores, doubt = scalarized(outputs, known, exact=True)
        entries = len(ancestors(filter(None, [*stores.values(), doubt])))
    return known if entries <= MOST_SCALARS else None


def _differentiable(nodes: tuple[Node | None, ...], skipped: Collection[int]) -> dict[int, Node]:
    return {
        k: x for k, x in enumerate(nodes) if x and x.dtype.is_floating_point and k not in skipped
    }
