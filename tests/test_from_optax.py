"""The corner cases of docs/numerics.md, on both libraries. `tests/transforms` has the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = np.float32([1, 2])


def updates(tx, grads=PARAMS, **extra_args):
    return tx.update(grads, tx.init(PARAMS), PARAMS, **extra_args)[0]


@pytest.mark.parametrize(
    ("max_norm", "grads", "theirs", "ours"),
    [
        (1e-30, [3e-25, 4e-25], [3e-25, 4e-25], [6e-31, 8e-31]),
        (0.0, [0, 0], [np.nan] * 2, [0, 0]),
        (np.inf, [np.inf, 1], [np.nan] * 2, [np.inf, 1]),
    ],
)
def test_the_clip_at_the_ends_of_its_range(max_norm, grads, theirs, ours):
    for library, expected in (optax, theirs), (jaxfused, ours):
        got = updates(library.clip_by_global_norm(max_norm), jnp.array(grads, "float32"))
        np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_the_norms_derivative_at_zero():
    assert jnp.isnan(jax.grad(optax.tree.norm)(0.0)) and jax.grad(jaxfused.global_norm)(0.0) == 0


@pytest.mark.parametrize(
    ("name", "args"), [("clip_by_global_norm", [1.0]), ("scale_by_adam", []), ("set_to_zero", [])]
)
def test_extra_arguments_are_ignored(name, args):
    ours, theirs = (getattr(library, name)(*args) for library in (jaxfused, optax))
    np.testing.assert_allclose(updates(ours, value=1.0), updates(theirs), rtol=1e-5)
    with pytest.raises(TypeError, match="value"):
        updates(theirs, value=1.0)


def test_only_the_rate_and_the_decay_may_be_arrays():
    ours, theirs = (updates(x.adamw(PARAMS, weight_decay=PARAMS)) for x in (jaxfused, optax))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    for name, argument in ("adam", "b1"), ("adam", "eps"), ("sgd", "momentum"):
        assert updates(getattr(optax, name)(1.0, **{argument: PARAMS / 4})).shape == (2,)
        with pytest.raises(TypeError, match=argument):
            getattr(jaxfused, name)(1.0, **{argument: PARAMS / 4})
