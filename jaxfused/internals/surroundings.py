"""The program around the equation that is being lowered.

JAX tells a lowering rule nothing of its callers, and their operations are not built yet. So this
reads the frames of JAX's own lowering functions, which are the only record of them.
"""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxlib.mlir import ir

from jaxfused._types import Equation, Jaxpr, MlirValue
from jaxfused.internals import contexts, self_check


class Level(NamedTuple):
    """A jaxpr that is being lowered, and the equation that it has got to."""

    jaxpr: Jaxpr
    eqn: Equation

    @property
    def later(self) -> list[Equation]:
        eqns = self.jaxpr.eqns
        return eqns[next(i for i, eqn in enumerate(eqns) if eqn is self.eqn) + 1 :]


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """Arguments and results are those of the whole program, by their place in its jaxpr."""

    levels: tuple[Level, ...]  # From the whole program inwards. The last has the equation itself.
    donated: frozenset[int]
    aliases: Mapping[int, int]  # From a result to the donated argument whose buffer it gets.
    argument_shardings: Sequence[object]
    result_shardings: Sequence[object]


def _last(items: Sequence[Any] | None, count: int) -> list[Any]:
    """Tokens and constants come before what belongs to the jaxpr."""
    return list(items)[len(items) - count :] if items else []


def _read(ctx: mlir.LoweringRuleContext) -> Surroundings:
    frame: Any = inspect.currentframe()
    levels: list[Level] = []
    while frame.f_code.co_name != "lower_jaxpr_to_module":
        if frame.f_code is mlir.jaxpr_subcomp.__code__:
            levels.insert(0, Level(frame.f_locals["jaxpr"], frame.f_locals["eqn"]))
        frame = frame.f_back
    arguments, results = len(levels[0].jaxpr.invars), len(levels[0].jaxpr.outvars)
    main: Any = ir.SymbolTable(ctx.module_context.module.operation)["main"]
    marks = _last(list(main.arg_attrs) if "arg_attrs" in main.attributes else [], arguments)
    tokens = len(main.type.results) - results  # Only once, since it lists every result's type.
    aliases = {
        mark["tf.aliasing_output"].value - tokens: i
        for i, mark in enumerate(marks)
        if "tf.aliasing_output" in mark
    }
    donors = (i for i, mark in enumerate(marks) if "jax.buffer_donor" in mark)
    return Surroundings(
        tuple(levels),
        frozenset({*aliases.values(), *donors}),
        aliases,
        _last(frame.f_locals["arg_shardings"], arguments),
        _last(frame.f_locals["result_shardings"], results),
    )


def _trial() -> bool:
    """Lowers a sharded program with one donated argument, and reads it from a nested `jit`."""
    trial_p, found = core.Primitive("jaxfused_trial"), []

    def lower(ctx: mlir.LoweringRuleContext, x: MlirValue) -> list[MlirValue]:
        found.append(_read(ctx))
        return [x]

    def program(kept: jax.Array, donated: jax.Array) -> jax.Array:
        return jax.jit(trial_p.bind)(kept + donated)

    trial_p.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(trial_p, lower, cacheable=False)
    split = NamedSharding(AbstractMesh((2,), ("x",), (AxisType.Auto,)), PartitionSpec("x"))
    x = jax.ShapeDtypeStruct((2,), jnp.float32, sharding=split)
    # Either of these would change the program: JAX donates nothing while it looks for NaN.
    with contexts.top_level(), jax.disable_jit(False), jax.debug_nans(False):
        traced = jax.jit(program, donate_argnums=1, out_shardings=split).trace(x, x)
        traced.lower(lowering_platforms=("cpu",))
    (seen,) = found
    names = [level.eqn.primitive.name for level in seen.levels]
    return names == ["jit", trial_p.name] and seen == Surroundings(
        seen.levels, frozenset({1}), {0: 1}, [split, split], [split]
    )


can_be_read = self_check(
    _trial,
    "read the program around a step",
    "every step runs on plain XLA, and a misplaced wrapper is not refused.",
)


def read(ctx: mlir.LoweringRuleContext) -> Surroundings | None:
    """None on a version of JAX that is built otherwise."""
    return _read(ctx) if can_be_read() else None
