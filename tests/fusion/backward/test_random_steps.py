"""Random chains on random stacks give the numbers that they give without `in_backward`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from tests.support import layered
from tests.support import references as ref

pytestmark = pytest.mark.usefixtures("standard_promotion")


def each(fn):
    return optax.stateless_with_tree_map(lambda update, _: fn(update))


LINKS = {
    "clip": optax.clip_by_global_norm(0.05),
    "block clip": optax.clip_by_block_rms(0.001),
    "momentum": optax.trace(0.5),
    "adam": optax.scale_by_adam(eps=0.1),
    "decay": optax.add_decayed_weights(0.1),
    "trust": optax.scale_by_trust_ratio(),
    "factored": optax.scale_by_factored_rms(min_dim_size_to_factor=4, epsilon=0.01),
    "rows": each(lambda x: x - x.mean(-1, keepdims=True) / 2),
    "largest": each(lambda x: x / (1 + jnp.abs(x).max())),
    "flat": each(lambda x: x / (1 + jnp.vdot(x, x))),
    "by first index": each(lambda x: (x.T * jnp.linspace(1, 2, len(x))).T),
}


@settings(max_examples=10)
@given(
    names=st.lists(st.sampled_from(sorted(LINKS)), min_size=1, max_size=3),
    count=st.sampled_from([2, 3, 24]),
    axis=st.integers(0, 1),
    reverse=st.booleans(),
)
def test_random_steps(names, count, axis, reverse):
    """With 24 layers, all axes have one length."""
    params = list(ref.draw([(count, 24, 24), (count, 24)], scale=0.2).values())
    params = [jnp.moveaxis(x, 0, axis) for x in params]
    tx = optax.chain(*map(LINKS.get, names), optax.scale(-0.01))

    def loss(params, x):
        stacks = [jnp.moveaxis(w, axis, 0) for w in params]
        x, _ = lax.scan(
            lambda x, w: (x + jnp.tanh(x @ w[0] + w[1]) / 4, None), x, stacks, reverse=reverse
        )
        return jnp.mean(x**2)

    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(updates)

    args = params, tx.init(params), jnp.linspace(-1, 1, 48).reshape(2, 24)
    got, expected = (layered.train(jax.jit(f), *args) for f in (layered.in_backward(step), step))
    ref.assert_close(got, expected, 1e-4)
