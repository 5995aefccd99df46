"""`to_compact` and `from_compact`, for all formats."""

import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization

import jaxfused
from jaxfused import from_compact, to_compact
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.formats import distance, rounded_int8, smallest

pytestmark = pytest.mark.usefixtures("standard_promotion")


def guarded(wrap):
    adamw = wrap(optax.adamw(optax.linear_schedule(0.01, 0.0, 9)))
    frozen = optax.partition(
        {0: adamw, 1: optax.set_to_zero()}, lambda x: dict.fromkeys(x, 0) | ONE
    )
    return jaxfused.skip_nonfinite(optax.chain(optax.clip_by_global_norm(1.0), frozen))


ONE = {"leaf0002": 1}


@pytest.mark.parametrize(("wrap", "error"), [(smallest, 0.05), (rounded_int8, 0.3)])
def test_a_run_switches_to_a_format_and_back_in_the_middle(wrap, error):
    params, gradients = ref.problem([(64, 64), (5,), (3,)], steps=6)
    full, small = guarded(lambda tx: tx), guarded(wrap)
    step, small_step = (jax.jit(optax_step(tx)) for tx in (full, small))
    carry = to_compact(small, *ref.with_optax(full, params, gradients[:2]))
    assert [x.dtype for x in carry[0].values()] == ["bfloat16", "bfloat16", "float32"]
    assert ref.types(carry[1]) == ref.types(small.init(carry[0]))
    for grads in gradients[2:4]:
        carry = small_step(*carry, grads)
    exported = from_compact(*carry)
    ref.assert_same_bits(from_compact(*to_compact(small, *exported)), exported)
    for grads in gradients[4:]:
        exported = step(*exported, grads)
    expected = ref.with_optax(full, params, gradients)
    assert ref.types(exported) == ref.types(expected)
    assert distance(*(x["leaf0000"] for x in (exported[0], expected[0], params))) < error


@pytest.mark.parametrize("moments", ["int8", "bfloat16"])
def test_moments_that_init_makes_bfloat16_are_converted_to_it(moments):
    (params, gradients), full = ref.problem([(1024, 6)]), optax.adam(0.1)
    carry = ref.with_optax(full, params, gradients)
    count, *wide = carry[1][0]
    _, state = to_compact(jaxfused.compact(full, moments=moments), *carry)
    expected = optax.ScaleByAdamState(count, *optax.tree.cast(wide, "bfloat16"))
    ref.assert_same_bits(state.inner_state[0], expected)


@pytest.mark.parametrize("library", ["msgpack", "eqx"])
def test_a_converted_state_in_format_1_whose_moments_stayed_float32_goes_on(library):
    full, params = optax.adam(0.1), jnp.ones(3)
    tx, (_, wide) = (
        jaxfused.compact(full, moments="bfloat16"),
        full.update(params / 2, full.init(params)),
    )
    like = to_compact(tx, params, full.init(params))[1]
    path = pathlib.Path(__file__).parents[2] / "fixtures" / f"converted_float32.{library}"
    if library == "msgpack":
        state, error = serialization.from_bytes(like, path.read_bytes()), 1e-5
    else:

        def cast(file, x):
            return eqx.default_deserialise_filter_spec(file, x).astype(x.dtype)

        state, error = eqx.tree_deserialise_leaves(path, like, cast), 2**-6
    updates, state = jax.jit(tx.update)(-params, state, params)
    ref.assert_close((updates, from_compact(params, state)[1]), full.update(-params, wide), error)


def test_a_tree_of_dtypes_says_how_each_parameter_is_stored():
    params, full = {"a": jnp.full(2, 0.1), "b": [jnp.full(2, 0.1)] * 2}, optax.adam(0.1)
    dtype = {"a": "float32", "b": jnp.float16}
    carry = to_compact(jaxfused.master_weights(full), params, full.init(params), dtype=dtype)
    assert [x.dtype for x in jax.tree.leaves(carry[0])] == ["float32", "float16", "float16"]
    ref.assert_same_bits(from_compact(*carry), (params, full.init(params)))


def test_exported_weights_outlive_a_donating_step():
    params = [jnp.ones(2, dtype) for dtype in ("bfloat16", "float16", "float32", "int32")]
    tx = jaxfused.master_weights(optax.sgd(0.1))
    state = tx.init(params)
    weights, _ = from_compact(params, state)
    for x in jax.tree.leaves((params, state)):
        x.delete()
    assert [x.tolist() for x in weights] == [[1, 1]] * 4


def test_init_puts_each_leafs_state_on_that_leafs_device():
    tx = jaxfused.master_weights(jaxfused.compact(jaxfused.adagrad(0.1)))
    together = {"a": jnp.full((64, 64), 2, "float16"), "b": jnp.ones((64, 64), "bfloat16")}
    devices = dict(zip(together, jax.devices("cpu")[1:], strict=False))
    state = tx.init(jax.device_put(together, devices))
    ref.assert_same_bits(jax.device_get(state), jax.device_get(tx.init(together)))
    for path, x in jax.tree.leaves_with_path(state):
        assert x.devices() == {devices[path[-1].key]} if x.ndim else not x.committed
