"""Every operation that kernels take, against XLA, on ordinary and special values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import primitives

import jaxfused
from jaxfused import _intrinsics
from jaxfused.pallas.multi_tensor import ops
from tests.support.backends import kernel_aliases, lower_for_cuda
from tests.support.planning import array, graph_of
from tests.support.references import TOLERANCE

COMPARISONS = [lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne]


def on_floats(x, y):
    unary = [
        lax.neg,
        lax.abs,
        lax.sqrt,
        lax.rsqrt,
        lax.exp,
        lax.log,
        lax.tanh,
        lax.sign,
        lax.square,
        *(lax.cbrt, lax.log1p, lax.expm1, lax.sin, lax.cos, lax.tan, lax.erf, lax.logistic),
        *(lax.floor, lax.ceil),
    ]
    return [
        *(f(x) for f in unary),
        *(f(x, y) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min)),
        *(f(x, y) for f in (lax.pow, lax.atan2)),
        primitives.add_jaxvals_p.bind(x, y),  # `grad` sums cotangents with it.
        jnp.where(x > 0, y > 0, y < 1).astype(x.dtype),
        *(lax.integer_pow(x, n) for n in (-2, 0, 1, 3)),
        lax.clamp(-jnp.ones_like(x), x, y),
        lax.stop_gradient(jnp.copy(x)),
        jnp.where(lax.is_finite(x) & ~(y > 0) | ((x > 0) ^ (y < 1)), x, y),
        *(f(x, y).astype(x.dtype) for f in COMPARISONS),
        x.astype(bool).astype(y.dtype),
        *(y.astype(d) for d in ("float16", "bfloat16", "float32") if d != y.dtype),
    ]


def on_integers(x, y):
    binary = [lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.shift_left, lax.shift_right_logical]
    return [
        *(f(x, y) for f in (*binary, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)),
        *(f(x, y).astype(x.dtype) for f in COMPARISONS),
        lax.select_n(lax.min(x & 3, np.array(2, x.dtype)), x, y, ~y),
        ~x,
        lax.square(x),
        x.astype("float32"),
        x.astype("bfloat16"),
        x.astype("uint32" if x.dtype == "int32" else "int32"),
        lax.bitcast_convert_type(lax.bitcast_convert_type(x, "float32"), "int32"),
    ]


def operands(dtype):
    if "int" in dtype:
        values = np.array([0, 1, -1, 5, 31, 32, 33, -7, 2**31 - 1, -(2**31)]).astype(dtype)
    else:
        values = np.array([0, -0.0, 1, -1, 0.3, -2.7, 9.5, np.inf, -np.inf, np.nan]).astype(
            jnp.dtype(dtype)
        )
    return [
        jnp.asarray(np.array(column))
        for column in zip(*itertools.product(values, values), strict=True)
    ]


DTYPES = sorted(dtype.name for dtype in ops.NUMBERS)


def on_whole_leaves(x):
    """These depend on a leaf's shape. `tests/test_intrinsics.py` and the formats run them."""
    largest = _intrinsics.named("group_max", lambda x: _intrinsics.group_max(x, 4))(x)
    repeated = _intrinsics.named("repeat", lambda x: _intrinsics.repeat(x, 4))(largest)
    return repeated, _intrinsics.once(_intrinsics.position(x)), jnp.ones_like(x)


def takes_some_dtype(operation):
    return any(
        operation.accepts(operands, result)
        for first, rest, result in itertools.product(ops.DTYPES, repeat=3)
        for operands in ([first], [first, rest], [first, rest, rest])
    )


def test_every_operation_that_kernels_take_is_tested():
    floats, integers = array(8), array(8, dtype="int32")
    graphs = (
        graph_of(on_floats, floats, floats),
        graph_of(on_integers, integers, integers),
        graph_of(on_whole_leaves, floats),
    )
    tested = {node.op for graph in graphs for node in graph.nodes if node.arrays}
    missing = [x for x in ops.OPERATIONS.values() if takes_some_dtype(x) and x not in tested]
    assert not missing, (
        f"Kernels take {missing}, but no test compares that with XLA. Add a call of each to "
        f"`on_floats` or `on_integers` in {__file__}."
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_operation_agrees_with_xla(kernels, dtype):
    fn = on_integers if "int" in dtype else on_floats
    with jax.enable_x64(dtype == "float64"):
        args = operands(dtype)
        got = kernels.run(jaxfused.fuse_fn(fn, implementation="pallas"), *args, launches=1)
        expected, jaxpr = jax.jit(fn)(*args), jax.make_jaxpr(fn)(*args).jaxpr
    names = {id(eqn.outvars[0]): eqn.primitive.name for eqn in jaxpr.eqns}
    assert len(kernels.launches[0].writes) == len(got)
    for x, y, result in zip(got, expected, jaxpr.outvars, strict=True):
        assert x.dtype == y.dtype
        x, y = (np.asarray(z).astype(np.float64) for z in (x, y))
        np.testing.assert_allclose(x, y, TOLERANCE.get(dtype, 0), err_msg=names.get(id(result), ""))


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_operation_lowers_for_cuda(dtype):
    fn = jaxfused.fuse_fn(on_integers if "int" in dtype else on_floats, implementation="pallas")
    with jax.enable_x64(dtype == "float64"):
        assert len(kernel_aliases(lower_for_cuda(jax.jit(fn), *operands(dtype)))) == 1


@pytest.mark.parametrize("dtype", [*DTYPES, "bool"])
def test_a_scalar_of_each_dtype_reaches_the_kernel(kernels, dtype):
    def fn(xs, scalars):
        return [
            jnp.broadcast_to(s, x.shape).astype(x.dtype) * x
            for x, s in zip(xs, scalars, strict=True)
        ]

    with jax.enable_x64(dtype == "float64"):
        scalars = [jnp.asarray(n).astype(dtype) for n in (3, 0)]
        xs = [jnp.ones(4, "float32"), jnp.ones(5, "float32")]
        got = kernels.run(jaxfused.fuse_fn(fn, implementation="pallas"), xs, scalars, launches=1)
    assert [x.tolist() for x in got] == [[float(scalars[0])] * 4, [0.0] * 5]


RANGES = [np.arange(n, dtype="float32") for n in (50_000, 30_000)]


def counts(xs):
    return [jnp.sum(x > 2, dtype=dtype) for x in xs for dtype in ("int32", "uint32")]


def test_sums_of_integers_lower_to_stores_of_their_own_width_with_x64(x64):
    fn = jax.jit(jaxfused.fuse_fn(counts, implementation="pallas"))
    assert kernel_aliases(lower_for_cuda(fn, RANGES)) == [0]


def test_sums_of_integers_are_right_with_x64(kernels, x64):
    got = kernels.run(jaxfused.fuse_fn(counts, implementation="pallas"), RANGES, launches=1)
    assert got == [49_997] * 2 + [29_997] * 2
