"""The operations and dtypes that kernels take, and the evaluation of a program on tiles."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused.pallas.multi_tensor.program import Accumulator, Op, Program

Function = Callable[..., jax.Array]

FLOATS = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
INTEGERS = frozenset(map(np.dtype, (jnp.int32, jnp.uint32)))
BOOLS = frozenset({np.dtype(bool)})
NUMBERS = FLOATS | INTEGERS
# These are only moved, and converted from and to other integers.
CODES = frozenset(map(np.dtype, (jnp.int8, jnp.uint8, jnp.int16, jnp.uint16)))
STORABLE = NUMBERS | CODES  # Booleans live in registers only.
DTYPES = STORABLE | BOOLS

# Primitives that not every JAX lowers for Mosaic GPU, and their names in MLIR's math dialect.
LIBRARY_CALLS = {"pow": "powf"} | {
    name: name
    for name in [
        "sqrt",
        "cbrt",
        "log1p",
        "expm1",
        "sin",
        "cos",
        "tan",
        "atan2",
        "erf",
        "floor",
        "ceil",
    ]
}


class Fold(NamedTuple):
    """A reduction's operation, on two arrays and along an axis."""

    pair: Function
    along: Function


FOLDS = {
    "add": Fold(lax.add, jnp.sum),
    "max": Fold(lax.max, jnp.max),
    "min": Fold(lax.min, jnp.min),
}


def identity(accumulator: Accumulator) -> np.ndarray:
    """The value that leaves a reduction as it is."""
    fold, dtype = accumulator
    low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray({"add": 0, "max": low, "min": high}[fold], dtype)


def _sign(x: jax.Array) -> jax.Array:
    one = jnp.ones_like(x)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))  # Keeps NaN and -0.0.


def _power(x: jax.Array, exponent: int) -> jax.Array:
    # Mosaic GPU's own integer_pow starts at 2.
    if exponent < 0:
        return 1 / _power(x, -exponent)
    return lax.integer_pow(x, exponent) if exponent > 1 else x if exponent else jnp.ones_like(x)


def _same(x: jax.Array) -> jax.Array:
    return x


def _named(dtypes: frozenset[np.dtype], names: str) -> dict[str, tuple[frozenset, Function]]:
    return {name: (dtypes, getattr(lax, name)) for name in names.split()}


# Primitive name: the dtypes of its operands, and its function.
_ARITHMETIC: dict[str, tuple[frozenset, Function]] = {
    **_named(NUMBERS, "add sub mul max min lt le gt ge eq ne"),
    **_named(FLOATS, "div neg abs rsqrt exp log tanh"),
    **_named(FLOATS, " ".join(LIBRARY_CALLS)),
    **_named(INTEGERS, "shift_left shift_right_logical"),
    "add_any": (NUMBERS, lax.add),
    "square": (NUMBERS, lambda x: x * x),
    "integer_pow": (FLOATS, _power),
    "sign": (FLOATS, _sign),
    "logistic": (FLOATS, lambda x: 1 / (1 + lax.exp(-x))),
    "is_finite": (FLOATS, lambda x: lax.abs(x) < np.inf),
    "clamp": (NUMBERS, lambda low, x, high: lax.min(lax.max(x, low), high)),
    "and": (INTEGERS | BOOLS, lax.bitwise_and),
    "or": (INTEGERS | BOOLS, lax.bitwise_or),
    "xor": (INTEGERS | BOOLS, lax.bitwise_xor),
    "not": (INTEGERS | BOOLS, lax.bitwise_not),
}
# These only move bits, so 16-bit operands are not widened.
_MOVES: dict[str, Function] = {
    "broadcast_in_dim": _same,
    "copy": _same,
    "stop_gradient": _same,
    "repeat": _same,
    "once": _same,
    "select_n": lax.select_n,
}
NAMES = frozenset({*_ARITHMETIC, *_MOVES, "convert_element_type", "bitcast_convert_type"})
ON_GROUPS = frozenset({"group_max", "repeat"})
# An executor has to supply `group_max(tile)`, and `index()` of each element in its leaf.
BY_PLACE = ON_GROUPS | {"position"}


def supports(name: str, operands: Sequence[np.dtype], result: np.dtype) -> bool:
    """Whether a kernel computes this primitive, on these dtypes, as XLA does."""
    if not DTYPES.issuperset([*operands, result]):
        return False
    if name == "position":
        return True
    if name == "group_max":
        return result in NUMBERS and result.itemsize <= 4
    if name == "convert_element_type" and not CODES.isdisjoint([*operands, result]):
        return (INTEGERS | CODES).issuperset([*operands, result])
    if name == "convert_element_type":
        # XLA saturates a float that an integer cannot hold; LLVM leaves the result undefined.
        return not (operands[0] in FLOATS and result in INTEGERS)
    if name == "bitcast_convert_type":
        return operands[0].itemsize == result.itemsize == 4
    if name == "select_n":
        return len(operands) == 3 and operands[0] in BOOLS
    if name in _ARITHMETIC:
        alike = len({*operands, result} - (BOOLS - {operands[0]})) == 1  # See `mul`'s `out_dtype`.
        return alike and operands[0] in _ARITHMETIC[name][0]
    return name in _MOVES


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype in FLOATS and x.dtype.itemsize == 2 else x


def _convert(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if x.dtype == dtype:
        return x
    return _widen(x) != 0 if dtype in BOOLS else _widen(x).astype(dtype)


def _position(index: jax.Array, scalars: Sequence[jax.Array]) -> jax.Array:
    """A shard has scalars: an offset, then pairs of a run's length and the gap that follows it."""
    pairs = zip(scalars[1::2], scalars[2::2], strict=True)
    terms = [*scalars[:1], *(lax.div(index, run) * gap for run, gap in pairs)]
    return functools.reduce(lax.add, terms, index)


def _apply(op: Op, args: Sequence[jax.Array], overrides: Mapping[str, Function]) -> jax.Array:
    if op.name == "select_n" and op.dtype in CODES:  # Mosaic GPU selects nothing of 8 bits.
        return lax.select_n(args[0], *(x.astype(jnp.int32) for x in args[1:])).astype(op.dtype)
    if op.name in _MOVES:
        return overrides.get(op.name, _MOVES[op.name])(*args)
    if op.name == "convert_element_type":
        return _convert(args[0], op.dtype)
    if op.name == "bitcast_convert_type":
        return lax.bitcast_convert_type(args[0], op.dtype)
    if op.name == "position":
        return _position(overrides["index"](), args)
    if op.name == "group_max":
        return overrides["group_max"](_widen(args[0])).astype(op.dtype)
    function = overrides.get(op.name, _ARITHMETIC[op.name][1])
    if op.exponent is not None:
        function = functools.partial(function, exponent=op.exponent)
    # Only some cards have 16-bit arithmetic, so it is done in float32 and rounded.
    result = function(*map(_widen, args)).astype(op.dtype)
    if op.name.startswith("shift"):
        # XLA shifts every bit out where LLVM leaves the result undefined.
        in_range = lax.bitcast_convert_type(args[1], jnp.uint32) < np.uint32(32)
        return lax.select(in_range, result, jnp.zeros_like(result))
    return result


def evaluate(
    program: Program,
    arrays: Sequence[jax.Array],
    scalars: Sequence[jax.Array],
    overrides: Mapping[str, Function],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The tiles to store and the tiles to reduce, from operands that all have a tile's shape."""
    registers = [
        *arrays,
        *(_convert(x, s.dtype) for x, s in zip(scalars, program.scalars, strict=True)),
    ]
    for op in program.ops:
        registers.append(_apply(op, [registers[i] for i in op.args], overrides))
    terms = zip(program.reductions, program.accumulators, strict=True)
    return (
        [registers[store.register] for store in program.stores],
        [_convert(registers[r.register], accumulator.dtype) for r, accumulator in terms],
    )
