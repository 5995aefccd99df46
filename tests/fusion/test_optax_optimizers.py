"""`fuse` of every optimizer that optax exports, against optax and the table in the docs."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.optimizers import matrices
from tests.support.pages import ROOT

pytestmark = pytest.mark.usefixtures("standard_promotion")

PAGE = ROOT / "docs" / "optimizers.md"
TABLE = {
    name: int(last) if last.isdigit() else None
    for names, last in re.findall(r"^\| (`.*`) \| (.*) \|$", PAGE.read_text(), re.MULTILINE)
    for name in re.findall(r"`(.*?)`", names)
}
SHAPES = [(130, 140), (1025,), (3, 4)]  # Adafactor factors only large matrices.


def loss(params):
    return sum(jnp.sum(jnp.sqrt(1 + (x - 0.5) ** 2)) for x in jax.tree.leaves(params)) / 100


def make(name):
    maker = functools.reduce(getattr, name.split("."), optax)
    more = {"noisy_sgd": (0.01, 0.55, 0), "contrib.dpsgd": (1.0, 0.1, 0)}  # The last is a key.
    return maker(0.05, *more.get(name, ()))


def train_step(tx, name, params, state, noise):
    value, grads = jax.value_and_grad(loss)(params)
    # The barrier keeps the backward pass out of the launches that are counted.
    grads = jax.lax.optimization_barrier(optax.tree.add_scale(grads, 0.01, noise))
    extra_args = {}
    if name in ("polyak_sgd", "contrib.momo", "contrib.momo_adam"):
        extra_args = {"value": value}
    elif name == "lbfgs":
        extra_args = {"value": value, "grad": grads, "value_fn": loss}
    elif name == "contrib.sophia":
        extra_args = {"obj_fn": loss}
    elif name == "contrib.dpsgd":
        grads = jax.tree.map(lambda g: jnp.stack([g, g * g]), grads)
    updates, state = tx.update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), state


def without_keys(tree):
    def data(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(data, tree)


def test_the_table_lacks_no_optimizer():
    exported = {
        name
        for name, x in vars(optax).items()
        if getattr(getattr(x, "func", x), "__module__", None) == optax.adam.__module__
    }
    assert len(exported) > 30
    assert exported == {name for name in TABLE if "." not in name}


@pytest.mark.filterwarnings("ignore:.*optimistic_adam.*:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", TABLE)
def test_each_has_optaxs_numbers_and_the_route_that_the_table_gives(kernels, name):
    params, noises = ref.problem(SHAPES, steps=7)  # RAdam changes its rule at the sixth.
    tx = make(name)
    theirs = jax.jit(functools.partial(train_step, tx, name))
    ours = functools.partial(train_step, jaxfused.fuse(tx), name)
    # After one step, since some of optax's states change their weak types in it.
    expected = theirs(params, tx.init(params), noises[0])
    got = jax.tree.map(jnp.copy, expected)
    misses = name in ("noisy_sgd", "contrib.dpsgd")
    warns = pytest.warns(jaxfused.NotFusedWarning, match="only 0 of 19,237")
    with warns if misses else contextlib.nullcontext():
        step = kernels.compile(ours, *got, noises[0], donate=(0, 1), launches=0 if misses else None)
    for noise in noises[1:]:
        got, expected = step(*got, noise), theirs(*expected, noise)
    assert ref.types(got) == ref.types(expected)
    if name == "lbfgs":  # Its state holds differences of nearly equal numbers.
        got, expected = got[0], expected[0]
    ref.assert_close(without_keys(got), without_keys(expected), 5e-4)
    assert bool(kernels.not_fused) == (TABLE[name] is None)
    if TABLE[name] is not None:
        moved = sum(launch.bytes_moved for launch in kernels.launches)
        others = {"adafactor": 8 * (1025 + 12), "sm3": 8 * 1025}.get(name, 0)  # As the page says.
        assert moved == TABLE[name] * optax.tree.size(params) + others
        assert all(launch.in_place == len(launch.writes) for launch in kernels.launches)


def by_hand(library, rate, max_norm, decay):
    return optax.chain(
        library.clip_by_global_norm(max_norm),
        library.scale_by_adam(),
        optax.add_decayed_weights(decay),
        optax.scale(-rate),
    )


def clip_adamw(library):
    return by_hand(library, 0.1, 1.0, 0.1)


# Each wrapper, from a library, and its number of launches.
WRAPPERS = {
    "inject_hyperparams": (
        lambda x: optax.inject_hyperparams(functools.partial(by_hand, x))(
            optax.linear_schedule(0.1, 0.01, 5), 1.0, 0.1
        ),
        2,
    ),
    "masked": (lambda x: optax.masked(clip_adamw(x), matrices), 3),
    "partition": (
        lambda x: optax.partition({True: x.lion(0.1), False: x.set_to_zero()}, matrices),
        1,
    ),
    "ema": (lambda x: optax.chain(clip_adamw(x), optax.ema(0.9)), 2),
    "apply_if_finite": (lambda x: optax.apply_if_finite(clip_adamw(x), 3), 2),
    "MultiSteps": (lambda x: optax.MultiSteps(clip_adamw(x), 3), 2),
    "MultiSteps that skips": (
        lambda x: optax.MultiSteps(clip_adamw(x), 2, should_skip_update_fn=optax.skip_not_finite),
        2,
    ),
    "nested": (lambda x: optax.apply_if_finite(optax.MultiSteps(clip_adamw(x), 2), 3), 2),
    "zero_nans": (lambda x: optax.chain(optax.zero_nans(), clip_adamw(x)), 2),
    "mechanize": (lambda x: optax.contrib.mechanize(x.sgd(0.1)), None),
    "sam": (lambda x: optax.contrib.sam(x.adam(0.1), x.sgd(0.01)), 1),
}
GUARDS = {"apply_if_finite", "MultiSteps that skips", "nested", "zero_nans"}


@pytest.mark.parametrize("library", [optax, jaxfused], ids=["optax", "jaxfused"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_are_seen_through_and_the_state_stays_in_place(kernels, name, library):
    wrap, launches = WRAPPERS[name]
    params, gradients = ref.problem([(1025,), (3, 4), (9, 9)], steps=7)
    if name in GUARDS:
        gradients[2]["leaf0000"] = gradients[2]["leaf0000"].at[-1].set(jnp.nan)
    got = kernels.train(jaxfused.fuse(wrap(library)), params, gradients, launches=launches)
    ref.assert_close(got, ref.with_optax(wrap(optax), params, gradients), 5e-4)
    assert not kernels.not_fused
    assert all(launch.in_place == len(launch.writes) for launch in kernels.launches)
    assert not kernels.copied_arrays


def test_lookahead_is_one_launch(kernels):
    fast, gradients = ref.problem([(1025,), (3, 4)], steps=4)
    params = optax.LookaheadParams(fast, jax.tree.map(jnp.copy, fast))
    tx = optax.lookahead(optax.adam(0.1), 3, 0.5)
    got = kernels.train(jaxfused.fuse(tx), params, gradients, launches=1)
    ref.assert_close(got, ref.with_optax(tx, params, gradients))
    assert jaxfused.explain(jaxfused.fuse(tx), params).launches == tuple(kernels.launches)


def test_apply_if_finite_gives_in_as_optaxs_does(kernels):
    params, tx = jnp.ones(3), optax.apply_if_finite(optax.sgd(0.1), 1)
    bad = jnp.array([1, jnp.inf, 1])
    assert kernels.train(jaxfused.fuse(tx), params, [bad])[0].tolist() == [1, 1, 1]
    assert kernels.train(jaxfused.fuse(tx), params, [bad, bad])[0][1] == -jnp.inf
