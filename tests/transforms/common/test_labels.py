"""Labels and masks inside a wrapper that hides the parameters' dtypes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util

import jaxfused
from jaxfused import compact, master_weights, skip_nonfinite
from tests.support import references as ref

pytestmark = pytest.mark.usefixtures("standard_promotion")

BRAIN = {"w": jnp.ones(4, "bfloat16")}
SGD = optax.sgd(0.25, 0.9)


def test_an_init_that_needs_values_or_bare_arrays_passes_the_check_of_labels():
    def bare(params):
        assert isinstance(params["w"], jax.Array)
        return ()

    for init in bare, lambda params: np.asarray(params["w"]).sum():
        tx = skip_nonfinite(optax.GradientTransformation(init, optax.identity().update))
        assert tx.init({"w": jnp.ones(2, "float16")}).skipped == 0


def by_dtype(x):
    return "train" if x.dtype == "float32" else "freeze"


@pytest.mark.parametrize("wrap", [skip_nonfinite, master_weights, compact])
@pytest.mark.parametrize(
    "labels",
    [
        lambda tree: jax.tree.map(by_dtype, tree),
        lambda tree: traverse_util.path_aware_map(lambda _, x: by_dtype(x), tree),
    ],
)
def test_labels_by_a_hidden_dtype_are_refused_and_the_cure_works(wrap, labels):
    params = {"frozen": jnp.ones(2, "float16"), "trained": jnp.ones(2)}
    parts = {"train": SGD, "freeze": optax.set_to_zero()}
    with pytest.raises(ValueError, match=f"`inner` of `{wrap.__name__}` makes labels or a mask"):
        wrap(optax.partition(parts, labels)).init(params)
    new, _ = ref.with_optax(wrap(optax.partition(parts, labels(params))), params, [params])
    assert (new["frozen"].tolist(), new["trained"].tolist()) == ([1, 1], [0.75, 0.75])


def test_labels_and_masks_without_state_are_checked_and_others_pass():
    params = {"w": jnp.ones((2, 2), "float16"), "b": jnp.ones(2)}
    parts = {"train": optax.sgd(0.5), "freeze": optax.set_to_zero()}
    for inner in (
        optax.partition(parts, lambda tree: jax.tree.map(by_dtype, tree)),
        jaxfused.adamw(0.1, mask=lambda tree: jax.tree.map(lambda x: x.itemsize == 2, tree)),
    ):
        with pytest.raises(ValueError, match="by dtype"):
            skip_nonfinite(inner).init(params)
    for mask in lambda x: x.ndim > 1, lambda x: jnp.issubdtype(x.dtype, jnp.floating):
        tx = skip_nonfinite(optax.adamw(0.5, mask=functools.partial(jax.tree.map, mask)))
        assert ref.with_optax(tx, params, [params])[0]["w"][0, 0] == 0.5


def test_a_state_that_only_differs_by_dtype_passes():
    params, tx = {"w": jnp.ones(2, "float16")}, skip_nonfinite(master_weights(optax.sgd(1e-4)))
    carry = ref.with_optax(tx, params, [params] * 20)
    np.testing.assert_allclose(jaxfused.from_compact(*carry)[0]["w"], 0.998, rtol=1e-5)


def test_a_mask_by_shape_passes_inside_several_wrappers():
    adamw = jaxfused.adamw(0.25, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    assert ref.with_optax(master_weights(compact(adamw)), BRAIN, [BRAIN])[0]["w"][0] == 0.75


def test_a_scaled_bfloat16_leaf_that_is_frozen_by_its_dtype_stays_frozen():
    params = {"frozen": jnp.ones(2, "bfloat16"), "trained": jnp.ones(2)}
    parts = {"train": SGD, "freeze": optax.set_to_zero()}
    tx = optax.partition(parts, lambda tree: jax.tree.map(by_dtype, tree))
    new, _ = ref.with_optax(skip_nonfinite(tx, loss_scale=2), params, [params])
    assert (new["frozen"].tolist(), new["trained"].tolist()) == ([1, 1], [0.875, 0.875])
