"""The cheaper instructions give what XLA gives, and the 8-bit formats take them."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from jaxfused.pallas.multi_tensor import shortcuts
from tests.support import formats
from tests.support.planning import array, plan_of, plan_of_step


def taken(launch):
    """How often each kind is, by the dtype of its result and its number of operands."""
    found = shortcuts.taken(launch.program).instructions
    own = (x for x in found if x.operation is shortcuts.ASSEMBLY)
    return collections.Counter((x.dtype.name, len(x.args)) for x in own)


WIDEN, DIVIDE, SIGNED, UNSIGNED = ("float32", 1), ("float32", 2), ("int8", 1), ("uint8", 1)


@pytest.mark.parametrize("wrap", [formats.smallest, formats.rounded_int8])
def test_adamw_in_8_bits_takes_each(wrap):
    (launch,) = plan_of_step(wrap(jaxfused.adamw(0.1)), array(64, 64, dtype="bfloat16")).launches
    assert taken(launch) == {WIDEN: 2, DIVIDE: 1, SIGNED: 1, UNSIGNED: 1}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, bits: x / (x + 1e-8),
        lambda x, bits: x / (jnp.sqrt(x) + x),
        lambda x, bits: jnp.minimum(bits, 255).astype("uint8"),  # Its sign bit may be set.
        lambda x, bits: jnp.minimum(bits >> 0, 255).astype("uint8"),
        lambda x, bits: jnp.minimum(bits >> 1, 200).astype("uint8"),
        lambda x, bits: jnp.minimum(bits >> 1, 255).astype("int8"),
    ],
)
def test_what_could_give_another_result_takes_none(fn):
    (launch,) = plan_of(fn, array(64), array(64, dtype="uint32")).launches
    assert not taken(launch)


def with_each(x, y, codes, eps):
    bits = codes.astype("uint32") * np.uint32(0x9E3779B9) >> (codes.astype("uint32") & 15)
    quotient = x.astype("float32") / (jnp.sqrt(y.astype("float32")) + eps)
    quotient = jnp.where(bits == 1, 0, quotient)  # So that all share a launch.
    signed = jnp.minimum(bits >> 20, 127).astype("int8") | (codes.astype("int8") & np.int8(-128))
    return quotient.astype("bfloat16"), jnp.minimum(bits >> 20, 255).astype("uint8"), signed


@pytest.mark.parametrize("eps", [0, 1e-8])
def test_every_bfloat16_and_every_code(kernels, eps):
    rng = np.random.default_rng(0)
    x, y = (rng.permutation(2**16).astype("uint16").view(jnp.bfloat16)[3:] for _ in "xy")
    args = x, y, np.arange(len(x)).astype("uint8"), np.float32(eps)
    (launch,) = plan_of(with_each, *args).launches
    assert taken(launch) == {WIDEN: 2, DIVIDE: 1, SIGNED: 1, UNSIGNED: 1}
    got = kernels.run(jaxfused.fuse_fn(with_each, implementation="pallas"), *args, launches=1)
    expected = jax.jit(with_each)(*args)
    quotients = (np.asarray(x[0]).astype("float64") for x in (got, expected))
    np.testing.assert_allclose(*quotients, rtol=2**-7, atol=1e-37)
    np.testing.assert_array_equal(got[1], expected[1])
    np.testing.assert_array_equal(got[2], expected[2])
