import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.backends import optax_step


@pytest.mark.parametrize(
    ("make", "error", "name"),
    [
        (lambda: jaxfused.clip_by_global_norm(-1), ValueError, "max_norm"),
        (lambda: jaxfused.clip_by_global_norm(math.nan), ValueError, "max_norm"),
        (lambda: jaxfused.clip_by_global_norm(jnp.float32(-1)), ValueError, "max_norm"),
        (lambda: jaxfused.clip_by_global_norm(None), TypeError, "max_norm"),
        (lambda: jaxfused.adam(0.1, b2=1), ValueError, "b2"),
        (lambda: jaxfused.adam(0.1, b2=1 - 1e-9), ValueError, "b2"),
        (lambda: jaxfused.adamw(0.1, b1=-0.1), ValueError, "b1"),
        (lambda: jaxfused.adamw(0.1, (0.9, 0.99)), TypeError, "b1"),
        (lambda: jaxfused.scale_by_adam(eps=-1e-8), ValueError, "eps"),
        (lambda: jaxfused.adam(0.1, eps_root=-1), ValueError, "eps_root"),
        (lambda: jaxfused.adam(math.nan), ValueError, "learning_rate"),
        (lambda: jaxfused.adam("3e-4"), TypeError, "learning_rate"),
        (lambda: jaxfused.adamw(0.1, weight_decay=math.inf), ValueError, "weight_decay"),
        (lambda: jaxfused.adam(0.1, mu_dtype="int8"), ValueError, "mu_dtype"),
        (lambda: jaxfused.adam(0.1, nu_dtype="float16"), ValueError, "nu_dtype"),
        (lambda: jaxfused.adam(0.1, nu_dtype="wide"), TypeError, "nu_dtype"),
        (lambda: jaxfused.adam(0.1, implementation="triton"), ValueError, "implementation"),
        (lambda: jaxfused.global_norm([], implementation="gpu"), ValueError, "implementation"),
        (lambda: jaxfused.global_norm({"name": "text"}), TypeError, "updates['name']"),
        (lambda: jaxfused.adam(0.1, l2=-1), ValueError, "l2"),
        (lambda: jaxfused.adamw(0.1, l2=math.inf), ValueError, "l2"),
        (lambda: jaxfused.sgd(0.1, l2=optax.constant_schedule(1)), TypeError, "l2"),
        (lambda: jaxfused.sgd(math.inf), ValueError, "learning_rate"),
        (lambda: jaxfused.sgd(0.1, -0.9), ValueError, "momentum"),
        (lambda: jaxfused.sgd(0.1, 0.9, dampening=2), ValueError, "dampening"),
        (lambda: jaxfused.sgd(0.1, 0.9, False, "int8"), ValueError, "accumulator_dtype"),
        (lambda: jaxfused.adagrad(0.1, -1), ValueError, "initial_accumulator_value"),
        (lambda: jaxfused.adagrad(0.1, eps=-1), ValueError, "eps"),
        (lambda: jaxfused.lamb(0.1, b2=1), ValueError, "b2"),
        (lambda: jaxfused.lamb(0.1, max_trust_ratio=0), ValueError, "max_trust_ratio"),
        (lambda: jaxfused.amsgrad(0.1, b1=1), ValueError, "b1"),
        (lambda: jaxfused.rmsprop(0.1, 1, bias_correction=True), ValueError, "decay"),
        (lambda: jaxfused.rmsprop(0.1, eps=math.nan), ValueError, "eps"),
        (lambda: jaxfused.rmsprop(0.1, initial_scale=-1), ValueError, "initial_scale"),
        (lambda: jaxfused.rmsprop(0.1, momentum=9), ValueError, "momentum"),
        (lambda: jaxfused.adan(0.1, b3=1), ValueError, "b3"),
        (lambda: jaxfused.adan(0.1, eps_root=-1), ValueError, "eps_root"),
        (lambda: jaxfused.lion(0.1, b2=1.1), ValueError, "b2"),
        (lambda: jaxfused.set_to_zero(implementation="gpu"), ValueError, "implementation"),
        (lambda: jaxfused.skip_nonfinite(optax.adam), TypeError, "inner"),
        (lambda: jaxfused.skip_nonfinite(optax.sgd(1), loss_scale=0), ValueError, "loss_scale"),
        (lambda: jaxfused.skip_nonfinite(optax.sgd(1), loss_scale="auto"), TypeError, "loss_scale"),
        (lambda: jaxfused.DynamicScale(math.inf), ValueError, "initial"),
        (lambda: jaxfused.DynamicScale(growth_interval=0), ValueError, "growth_interval"),
        (lambda: jaxfused.DynamicScale(growth_factor=0.5), ValueError, "growth_factor"),
        (lambda: jaxfused.DynamicScale(backoff_factor=0), ValueError, "backoff_factor"),
        (lambda: jaxfused.DynamicScale(backoff_factor=2), ValueError, "backoff_factor"),
        (lambda: jaxfused.fuse(optax.adam), TypeError, "tx"),
        (lambda: jaxfused.fuse_fn(optax.adam(0.1)), TypeError, "fn"),
        (lambda: jaxfused.step(optax.sgd(0.1), 1.0, (), None), ValueError, "params"),
    ],
)
def test_a_bad_argument_is_named(make, error, name):
    with pytest.raises(error, match=re.escape(f"`{name}`")):
        make()


def test_traced_hyperparameters_are_accepted(backend):
    params, (grads,) = ref.problem([(9,)], steps=1)

    def step(library, max_norm, *numbers, **options):
        tx = optax.chain(
            library.clip_by_global_norm(max_norm, **options), library.adamw(*numbers, **options)
        )
        return optax_step(tx)(params, tx.init(params), grads)

    def ours(*numbers):
        return step(jaxfused, *numbers, implementation=backend.implementation)

    numbers = 0.5, 0.1, 0.8, 0.9, 1e-3, 1e-4
    got = backend.run(ours, *numbers)
    with jax.numpy_dtype_promotion("standard"):
        ref.assert_close(got, step(optax, *numbers))


TRANSFORMS = {
    "adam": jaxfused.adam(0.1),
    "adamw": jaxfused.adamw(0.1),
    "scale_by_adam": jaxfused.scale_by_adam(),
    "clip": jaxfused.clip_by_global_norm(1.0),
    "fuse": jaxfused.fuse(optax.sgd(0.1)),
}
CALLS = {
    "eager": lambda tx, *args: tx.update(*args),
    "jit": lambda tx, *args: jax.jit(tx.update)(*args),
    "step": jaxfused.step,
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_gradient_of_another_shape_names_the_path_and_both_shapes(name, call):
    tx, params = TRANSFORMS[name], {"w": jnp.ones((2, 3))}
    message = "`grads['w']` has shape (3,), but `params['w']` has shape (2, 3)"
    with pytest.raises(ValueError, match=re.escape(message)):
        CALLS[call](tx, {"w": jnp.ones(3)}, tx.init(params), params)


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ({"w": jnp.ones((2, 3))}, ValueError, r"`grads['w']` has shape (2, 3)"),
        (
            {"w": jnp.ones(3), "extra": jnp.ones(3)},
            ValueError,
            "`grads['extra']` has no counterpart",
        ),
        ({}, ValueError, "['w']` has no gradient"),
        ({"w": jnp.ones(3, "complex64")}, TypeError, "`grads['w']` is complex"),
        ({"w": "text"}, TypeError, "`grads['w']` must be an array"),
    ],
)
@pytest.mark.parametrize("with_params", [True, False])
def test_gradients_that_do_not_fit_are_named(grads, error, message, with_params):
    tx, params = jaxfused.adam(0.1), {"w": jnp.ones(3)}
    with pytest.raises(error, match=re.escape(message)):
        tx.update(grads, tx.init(params), params if with_params else None)


def test_step_never_broadcasts_a_parameter():
    tx, params = optax.sgd(0.1), {"w": jnp.ones(3)}
    with pytest.raises(ValueError, match=re.escape("`params['w']` has shape (2, 3)")):
        jaxfused.step(tx, {"w": jnp.ones((2, 3))}, tx.init(params), params)


def test_decay_needs_the_parameters():
    tx, params = jaxfused.adamw(0.1), jnp.ones(3)
    with pytest.raises(ValueError, match="params"):
        tx.update(params, tx.init(params))


def test_the_state_of_another_optimizer_is_refused():
    params = jnp.ones(3)
    with pytest.raises(TypeError, match="`state`"):
        jaxfused.adam(0.1).update(params, optax.sgd(0.1).init(params), params)
