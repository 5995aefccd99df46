"""The elementwise operations, which of them kernels take, and how a program is evaluated on tiles.

This table is the one answer to whether an equation is elementwise. A new operation is one call of
`register`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxfused import _intrinsics
from jaxfused._types import Equation
from jaxfused.pallas.multi_tensor.program import Accumulator, Function, Operation, Program

Overrides = Mapping[Operation, Function]  # What an executor does in its own way.

FLOATS = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
INTEGERS = frozenset(map(np.dtype, (jnp.int32, jnp.uint32)))
BOOLS = frozenset({np.dtype(bool)})
NUMBERS = FLOATS | INTEGERS
# These are only moved, masked, and converted from and to other integers.
CODES = frozenset(map(np.dtype, (jnp.int8, jnp.uint8, jnp.int16, jnp.uint16)))
STORABLE = NUMBERS | CODES  # Booleans live in registers only.
DTYPES = STORABLE | BOOLS

OPERATIONS: dict[core.Primitive | str, Operation] = {}


def register(
    key: core.Primitive | str,
    dtypes: Set[np.dtype] | Callable[[Sequence[np.dtype], np.dtype], bool] = frozenset(),
    function: Function | None = None,
    *,
    library: str | None = None,
    params: tuple[str, ...] = (),
    widens: bool = True,
) -> Operation:
    """Declares an elementwise operation.

    Args:
        key: Its primitive, or the name of an intrinsic.
        dtypes: Those on which a kernel computes what XLA does, for operands that all have one
            dtype. Or a test of the operands' dtypes and the result's. With none it stays on XLA.
        function: Computes it on tiles, from operations that Mosaic GPU lowers. By default it is
            the function in `lax` that has the primitive's name.
        library: Its name in MLIR's math dialect, which the kernel then calls in place of
            `function`. Give it for a primitive that not every JAX lowers for Mosaic GPU.
        params: Those of the equation's parameters that `function` takes, as keywords. A `library`
            operation takes none.
        widens: Whether 16-bit floats are computed in float32 and rounded, since only some cards
            have 16-bit arithmetic. An operation that only moves bits needs none of that.
    """

    def accepts(operands: Sequence[np.dtype], result: np.dtype) -> bool:
        if not DTYPES.issuperset([*operands, result]):
            return False
        if callable(dtypes):
            return dtypes(operands, result)
        # The result may be a comparison's, but not that of a `mul` with an `out_dtype`.
        return len({*operands, result} - (BOOLS - {operands[0]})) == 1 and operands[0] in dtypes

    name = key if isinstance(key, str) else key.name
    assert not library or (widens and not params), "`library` takes float32, and no parameters"
    function = function or getattr(lax, name, None)
    OPERATIONS[key] = Operation(name, accepts, function, library, params, widens)
    return OPERATIONS[key]


def of(eqn: Equation) -> Operation | None:
    """An equation's operation if it is elementwise, whatever its dtypes."""
    return OPERATIONS.get(eqn.primitive) or OPERATIONS.get(_intrinsics.name_of(eqn))


def _sign(x: jax.Array) -> jax.Array:
    one = jnp.ones_like(x)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))  # Keeps NaN and -0.0.


def _power(x: jax.Array, y: int) -> jax.Array:
    if y < 0:  # Mosaic GPU's own integer_pow starts at 2.
        return 1 / _power(x, -y)
    return lax.integer_pow(x, y) if y > 1 else x if y else jnp.ones_like(x)


def _shift(shift: Function, x: jax.Array, bits: jax.Array) -> jax.Array:
    """XLA shifts every bit out where LLVM leaves the result undefined."""
    result = shift(x, bits)
    in_range = lax.bitcast_convert_type(bits, jnp.uint32) < np.uint32(32)
    return lax.select(in_range, result, jnp.zeros_like(result))


def _select(which: jax.Array, *cases: jax.Array) -> jax.Array:
    if cases[0].dtype in CODES:  # Mosaic GPU selects nothing of 8 bits.
        return _select(which, *(x.astype(jnp.int32) for x in cases)).astype(cases[0].dtype)
    if which.dtype in BOOLS:
        return lax.select_n(which, *cases)
    chosen = cases[0]  # By a number, as `vmap` chooses among the branches of a `cond`.
    for number, case in enumerate(cases[1:], 1):
        chosen = lax.select(which >= number, case, chosen)
    return chosen


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype in FLOATS and x.dtype.itemsize == 2 else x


def _convert(x: jax.Array, new_dtype: np.dtype) -> jax.Array:
    if x.dtype == new_dtype:
        return x
    return _widen(x) != 0 if new_dtype in BOOLS else _widen(x).astype(new_dtype)


def _converts(operands: Sequence[np.dtype], result: np.dtype) -> bool:
    if not CODES.isdisjoint([*operands, result]):
        return (INTEGERS | CODES).issuperset([*operands, result])
    # XLA saturates a float that an integer cannot hold; LLVM leaves the result undefined.
    return not (operands[0] in FLOATS and result in INTEGERS)


for _p in lax.add_p, lax.sub_p, lax.mul_p, lax.max_p, lax.min_p:
    register(_p, NUMBERS)
for _p in lax.lt_p, lax.le_p, lax.gt_p, lax.ge_p, lax.eq_p, lax.ne_p:
    register(_p, NUMBERS)
for _p in lax.div_p, lax.neg_p, lax.abs_p, lax.rsqrt_p, lax.exp_p, lax.log_p, lax.tanh_p:
    register(_p, FLOATS)
for _p in lax.sqrt_p, lax.cbrt_p, lax.log1p_p, lax.expm1_p, lax.erf_p, lax.floor_p, lax.ceil_p:
    register(_p, FLOATS, library=_p.name)
for _p in lax.sin_p, lax.cos_p, lax.tan_p, lax.atan2_p:
    register(_p, FLOATS, library=_p.name)
for _p in lax.and_p, lax.or_p, lax.xor_p, lax.not_p:
    register(_p, INTEGERS | CODES | BOOLS, getattr(lax, f"bitwise_{_p.name}"))
for _p in lax.shift_left_p, lax.shift_right_logical_p:
    register(_p, INTEGERS, functools.partial(_shift, _p.bind))
for _p in lax.real_p, lax.imag_p, lax.conj_p, lax.complex_p, lax.reduce_precision_p:
    register(_p)
register(lax.pow_p, FLOATS, library="powf")
register(primitives.add_jaxvals_p, NUMBERS, lax.add)
register(lax.square_p, NUMBERS, lambda x: x * x)
register(lax.integer_pow_p, FLOATS, _power, params=("y",))
register(lax.sign_p, FLOATS, _sign)
register(lax.logistic_p, FLOATS, lambda x: 1 / (1 + lax.exp(-x)))
register(lax.is_finite_p, FLOATS, lambda x: lax.abs(x) < np.inf)
register(lax.clamp_p, NUMBERS, lambda low, x, high: lax.min(lax.max(x, low), high))
register(
    lax.select_n_p, lambda xs, _: len(xs) > 2 and xs[0] in BOOLS | INTEGERS, _select, widens=False
)
register(lax.convert_element_type_p, _converts, _convert, params=("new_dtype",), widens=False)
register(
    lax.bitcast_convert_type_p,
    lambda operands, result: operands[0].itemsize == result.itemsize == 4,
    params=("new_dtype",),
)
_identity = functools.partial(register, dtypes=DTYPES, function=lambda x: x, widens=False)
_identity(lax.copy_p)
_identity(primitives.stop_gradient_p)
BROADCAST = _identity(lax.broadcast_in_dim_p)  # Of a scalar, which a tile holds everywhere.
ONCE = _identity("once")
REPEAT = _identity("repeat")  # A tile holds a group's value once for each of its elements.
# Each executor supplies these two.
GROUP_MAX = register("group_max", {dtype for dtype in NUMBERS if dtype.itemsize <= 4})
POSITION = register("position", lambda *_: True)
ON_GROUPS = frozenset({GROUP_MAX, REPEAT})


def position(index: jax.Array, *scalars: jax.Array) -> jax.Array:
    """From an index in a shard to one in its leaf. See `shards.position_scalars`."""
    pairs = zip(scalars[1::2], scalars[2::2], strict=True)
    terms = [*scalars[:1], *(lax.div(index, run) * gap for run, gap in pairs)]
    return functools.reduce(lax.add, terms, index)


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
    fold, dtype, _ = accumulator
    low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray({"add": 0, "max": low, "min": high}[fold], dtype)


def evaluate(
    program: Program,
    arrays: Sequence[jax.Array],
    scalars: Sequence[jax.Array],
    overrides: Overrides,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The tiles to store and the tiles to reduce, from operands that all have a tile's shape."""
    registers = [*arrays, *map(_convert, scalars, (s.dtype for s in program.scalars))]
    for operation, args, dtype, params in program.instructions:
        function = overrides.get(operation, operation.function)
        assert function is not None, f"the executor must supply {operation.name}"
        tiles = (_widen(registers[i]) if operation.widens else registers[i] for i in args)
        registers.append(function(*tiles, **dict(params)).astype(dtype))
    terms = zip(program.reductions, program.accumulators, strict=True)
    return (
        [registers[store.register] for store in program.stores],
        [_convert(registers[r.register], accumulator.dtype) for r, accumulator in terms],
    )
