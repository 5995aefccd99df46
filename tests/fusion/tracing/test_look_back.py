"""Casts and scalings that lead to a gradient are done again inside the kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.optimizers import clip_adamw

PARAMS, (GRADS,) = ref.problem([(5, 7), (300,)], steps=1)


def arguments(tx):
    return PARAMS, tx.init(PARAMS), GRADS


@pytest.mark.parametrize("dtype", ["bool", "int4", "int8", "float8_e4m3fn", "int32", "bfloat16"])
def test_a_gradient_cast_from_any_dtype(kernels, dtype):
    tx, source = clip_adamw(), np.array([1, 0, 1, 1]).astype(jnp.dtype(dtype))

    def step(params, state, source):
        return optax_step(tx)(params, state, source.astype("float32"))

    got = kernels.run(step, jnp.ones(4), tx.init(jnp.ones(4)), source, launches=2)
    ref.assert_close(
        got, ref.with_optax(ref.optax_clip_adamw(), jnp.ones(4), [source.astype("float32")])
    )
    assert kernels.launches[0].reads == (dtype if dtype in ("int32", "bfloat16") else "float32",)


@pytest.mark.parametrize("clip", [jaxfused.clip_by_global_norm, optax.clip_by_global_norm])
@pytest.mark.parametrize("cast", [True, False])
def test_casts_scalings_and_clips_never_reach_memory(kernels, standard_promotion, clip, cast):
    grads = optax.tree.cast(GRADS, "bfloat16")

    def prepare(grads, scale):
        return jax.tree.map(lambda g: (g.astype("float32") if cast else g) / scale, grads)

    tx = optax.chain(clip(1.0), jaxfused.adamw(0.1))

    def step(params, state, grads, scale):
        return optax_step(tx)(params, state, prepare(grads, scale))

    got = kernels.run(step, PARAMS, tx.init(PARAMS), grads, 4.0)
    expected = ref.with_optax(ref.optax_clip_adamw(), PARAMS, [prepare(grads, 4.0)])
    ref.assert_close(got, expected, 1e-5 if cast else 3e-2)
    assert sorted(kernels.launches[-1].reads) == ["bfloat16"] + ["float32"] * 3
    # The gradient that the kernels read is the argument itself: they do the division too.
    eqns = jax.make_jaxpr(step)(PARAMS, tx.init(PARAMS), grads, 4.0).jaxpr
    last = [e for e in eqns.eqns if e.primitive.name == "jaxfused"][-1]
    assert all(v in eqns.invars for v in last.invars if v.aval.size > 1)


def test_a_narrowed_gradient_is_read_narrow(emulated):
    tx = jaxfused.adam(0.1)
    emulated.run(
        lambda p, s, g: optax_step(tx)(p, s, optax.tree.cast(g, "bfloat16")), *arguments(tx)
    )
    assert "bfloat16" in emulated.launches[0].reads


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_cast_inside_a_nested_call_is_reported(emulated, wrap):
    tx = clip_adamw()

    def step(params, state):
        loss = wrap(lambda p: jnp.sum(jnp.sin(p.astype("bfloat16"))))
        return optax_step(tx)(params, state, jax.grad(loss)(params))

    params = jnp.ones((4, 4))
    with pytest.warns(jaxfused.NotFusedWarning, match="nested `jit`"):
        new, _ = emulated.run(step, params, tx.init(params), launches=2)
    np.testing.assert_allclose(new, 0.9, rtol=1e-4)
