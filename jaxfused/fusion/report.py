"""Tells the user how fused functions were lowered: the record that `explain` reads, and warnings.

A miss is a step that runs on plain XLA although it is lowered for a GPU. It gives a warning, or an
error if the user asked for the kernels.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfused._types import Equation, MlirValue, Operand
from jaxfused._warnings import warn
from jaxfused.fusion.route import Route
from jaxfused.internals import lowering
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import Program

# The causes of a miss, each with its cure, and two other notes.
_WRAP_IT = "Put `@jaxfused.fuse_fn` around the whole train step, under its `jit`."
ACCEPT_IT = "Pass `implementation='xla'` to accept that."

NO_PARAMS = f"`update` got no `params`, so a kernel cannot write them. {_WRAP_IT}"
OUTSIDE_JIT = "`update` was called outside `jit`. Put it and `apply_updates` under one `jit`."
UPDATES_RETURNED = (
    "its updates are returned, so they must be written to memory. Apply them under the same `jit`, "
    "and return only what is logged of them, under `@jaxfused.fuse_fn`."
)
UPDATES_LEAVE = f"its updates leave a `{{}}` before they are applied. {_WRAP_IT}"
UPDATES_CHANGED = (
    f"its updates are not added to the parameters as they are, as with a later link. {_WRAP_IT}"
)
UPDATES_READ = f"its updates are read as well as applied, as for a logged norm. {_WRAP_IT}"
CONTROL_FLOW = (
    "its updates leave a `cond` that spares work on some steps, or whose branches hold work that "
    "the kernels cannot do. Put `@jaxfused.fuse_fn` around the whole train step with its "
    "gradients, in place of `fuse` or `step`."
)
OLD_OR_NEW = (
    "`jnp.where` chooses between its results and their old values afterwards, in a pass of its "
    f"own. {_WRAP_IT}"
)
NEEDS_VALUES = (
    "it branches on a value or hands one to NumPy, so it cannot be traced. Use `jnp` throughout."
)
NOT_PRUNED = (
    "JAX ran no dead-code pass here (as under `keep_unused=True`, or in a `while_loop` before JAX "
    f"0.12), so it is unknown whether the updates are needed. {_WRAP_IT}"
)
UNKNOWN_PROGRAM = "the program around it cannot be read on this JAX."
UNKNOWN_TRACERS = f"`optax.apply_updates` cannot be followed on this JAX. {_WRAP_IT}"
EFFECTS = f"the optimizer has effects, such as a debug print or a callback. {_WRAP_IT}"
NO_OPTIMIZER = (
    "`fuse_fn` finds no optimizer in it: it cannot follow a gradient to an argument that is "
    "updated. If there is one, put `fuse_fn` around the update alone, or use `jaxfused.step`."
)
GRAD = f"the kernels have no rule for differentiation. {ACCEPT_IT}"
UNPLACED = (
    "it is not known how XLA will shard some leaves, or their shards are uneven, hold partial sums "
    "or split a group of `compact` (see `group_size`). Give the parameters a `NamedSharding` with "
    "`jax.device_put` or `in_shardings`. If they have one, state the gradients' with "
    "`jax.lax.with_sharding_constraint`."
)
SYMBOLIC = f"the kernels need static shapes. {ACCEPT_IT}"
NOT_CUDA = f"the kernels need a program for NVIDIA GPUs alone. {ACCEPT_IT}"
DEBUGGING = (
    "`jax_disable_jit`, `jax_debug_nans` or `jax_debug_infs` runs it one operation at a time."
)
SUMS_IN_COND = (
    "On plain XLA: the sums in a `cond` whose other work is there too. A kernel for them alone "
    "would keep XLA from merging the branches."
)
IN_A_LOOP = "Launches in the backward `scan` run once for each layer, and count for all."
SPLIT_BY_LAYER = (
    "`in_backward=True` cannot update a stack of shape {} whose layers lie on different devices, "
    "since XLA would gather it in every turn of the loop. Shard it along another axis."
)
PASSES = "The backward pass runs {} times, since the updates wait for a sum over all layers."
HIDDEN_CAST = (
    "A gradient is widened inside a nested `jit` or `remat`, so the wide copy reaches memory. "
    + _WRAP_IT
)

# The record is kept in the module, so that `explain` finds it even if JAX has cached the lowering.
_ATTRIBUTE = "jaxfused.report"


@dataclasses.dataclass(frozen=True)
class LaunchFacts:
    """One kernel launch.

    Attributes:
        leaves: How many leaves it covers.
        elements: How many elements those have on one device.
        reads: The name of the dtype of each array that it reads for a leaf.
        writes: The same for each array that it writes.
        in_place: How many of those writes go over an operand.
        sums: How many reductions (sum, max, min, all, any) it takes of each leaf.
        bytes_moved: The bytes that it reads and writes.
    """

    leaves: int
    elements: int
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    in_place: int
    sums: int
    bytes_moved: int


@dataclasses.dataclass
class Report:
    launches: list[LaunchFacts] = dataclasses.field(default_factory=list)
    not_fused: list[str] = dataclasses.field(default_factory=list)
    parameters: int = 0  # On one device.
    updated: int = 0  # By the kernels of all devices. See `census`.
    has_warned: bool = False
    symmetric_products: int = 0
    bytes_copied: int = 0


@contextlib.contextmanager
def editing(ctx: mlir.LoweringRuleContext) -> Iterator[Report]:
    """The record of the module that is being lowered."""
    yield (record := lowering.per_module(ctx, Report))
    lowering.set_attribute(ctx, _ATTRIBUTE, json.dumps(dataclasses.asdict(record)))


def add_launch(ctx: mlir.LoweringRuleContext, program: Program, sizes: Sequence[int]) -> None:
    facts = LaunchFacts(
        leaves=len(sizes),
        elements=sum(sizes),
        reads=tuple(dtype.name for dtype in program.arrays),
        writes=tuple(dtype.name for dtype in program.stored_dtypes),
        in_place=sum(store.overwrites is not None for store in program.stores),
        sums=len(program.reductions),
        bytes_moved=program.bytes_moved(sum(sizes)),
    )
    with editing(ctx) as record:
        record.launches.append(facts)


@contextlib.contextmanager
def repeated(ctx: mlir.LoweringRuleContext, times: int) -> Iterator[None]:
    """The launches that are added inside run this often."""
    first = len(lowering.per_module(ctx, Report).launches)
    yield
    if times > 1 and lowering.per_module(ctx, Report).launches[first:]:
        add_note(ctx, IN_A_LOOP, warning=False)
        with editing(ctx) as record:
            record.launches[first:] = [
                dataclasses.replace(
                    x, elements=x.elements * times, bytes_moved=x.bytes_moved * times
                )
                for x in record.launches[first:]
            ]


def add_note(ctx: mlir.LoweringRuleContext, note: str, *, warning: bool) -> None:
    """Records something that is not fused. A module warns only of the first thing."""
    if note not in lowering.per_module(ctx, Report).not_fused:
        with editing(ctx) as record:
            record.not_fused.append(note)
            is_first, record.has_warned = not record.has_warned, record.has_warned or warning
        if warning and is_first:
            warn(note)


def read(module: Any) -> Report:
    """The record in a lowered MLIR module."""
    saved = json.loads(lowering.get_attribute(module, _ATTRIBUTE) or "{}")
    launches = [
        LaunchFacts(**facts | {key: tuple(facts[key]) for key in ("reads", "writes")})
        for facts in saved.pop("launches", [])
    ]
    return Report(launches, **saved)


missed_p = core.Primitive("jaxfused_missed")


def marks_an_effect(eqn: Equation) -> bool:
    """In a whole step the mark is dropped, since there an effect costs no kernel."""
    return eqn.primitive is missed_p and eqn.params["cause"] == EFFECTS


def miss_message(cause: str) -> str:
    return f"This step runs on plain XLA, because {cause}"


def mostly_missed_message(on_kernels: int, total: int, operation: str, reason: str) -> str:
    return (
        f"The optimizer updates only {on_kernels:,} of {total:,} parameters on the kernels. The "
        f"others stay on plain XLA with `{operation}` ({reason}). {ACCEPT_IT}"
    )


def _refuse_if_forced(route: Route, cause: str) -> None:
    if route.is_forced:
        raise ValueError(f"`implementation='pallas'` cannot be honoured, because {cause}")


def missed_at_lowering(ctx: mlir.LoweringRuleContext, route: Route, cause: str) -> None:
    """Raises, warns or does nothing, for a step that is about to be lowered to plain XLA."""
    _refuse_if_forced(route, cause)
    if lowering.target(ctx).is_gpu or route.emulate:
        has_warned = cause in (UNKNOWN_PROGRAM, UNKNOWN_TRACERS)
        add_note(ctx, miss_message(cause), warning=not has_warned)


def mark_missed(results: Sequence[Any], route: Route, cause: str) -> list[Operand]:
    """The results of a step that was traced as ordinary JAX, marked with the cause.

    The platform is not known while tracing. So the mark, an identity, takes the cause to lowering.
    """
    if route.implementation == "xla":
        return list(results)
    return [missed_p.bind(x, route=route, cause=cause) for x in results]


@missed_p.def_impl
def _evaluate(x: Operand, *, route: Route, cause: str) -> Operand:
    _refuse_if_forced(route, cause)
    if route.emulate or any(device.platform == "gpu" for device in getattr(x, "devices", tuple)()):
        warn(miss_message(cause))
    return x


def _lower(
    ctx: mlir.LoweringRuleContext, x: MlirValue, *, route: Route, cause: str
) -> list[MlirValue]:
    missed_at_lowering(ctx, route, cause)
    return [x]


ops.register(missed_p)
missed_p.def_abstract_eval(lambda x, **_: x)
ad.deflinear2(missed_p, lambda cotangent, x, **_: [cotangent])
batching.defvectorized(missed_p)
mlir.register_lowering(missed_p, _lower)
