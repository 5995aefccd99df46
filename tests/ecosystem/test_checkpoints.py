"""A run that is saved and resumed: with each checkpoint library, under optax, on another mesh."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.checkpoints import with_equinox, with_flax, with_orbax
from tests.support.optimizers import matrices

pytestmark = pytest.mark.usefixtures("standard_promotion")

SHAPES = [(8, 24), (24,), ()]
SCHEDULE = optax.linear_schedule(0.1, 0.01, 5)


FORMATS = pytest.mark.parametrize("save_and_restore", [with_orbax, with_flax, with_equinox])
DIRECTIONS = pytest.mark.parametrize(
    "first, second", [(optax, jaxfused), (jaxfused, optax)], ids=["from optax", "to optax"]
)


def clip_adamw(library):
    adamw = library.adamw(SCHEDULE, weight_decay=0.1, mask=matrices)
    return optax.chain(library.clip_by_global_norm(1.0), adamw)


def family(library):
    """Every optimizer at once, each on the leaves under its name."""
    members = {
        "adamw": clip_adamw(library),
        "injected": optax.inject_hyperparams(library.adam)(SCHEDULE),
        "sgd": library.sgd(SCHEDULE, momentum=0.9),
        "rmsprop": library.rmsprop(0.1, centered=True, momentum=0.5, bias_correction=True),
        "frozen": library.set_to_zero(),
        **{x: getattr(library, x)(0.1) for x in ("amsgrad", "adagrad", "adan", "lion", "lamb")},
    }
    return optax.partition(members, {name: name for name in members}), list(members)


def advance(step, carry, gradients):
    for grads in gradients:
        carry = step(*carry, grads)
    return carry


def blank(tx, params):
    """What a new process has before it restores."""
    params = optax.tree.zeros_like(params)
    return params, tx.init(params)


@pytest.fixture(scope="module")
def family_steps():
    return {library: jax.jit(optax_step(family(library)[0])) for library in (optax, jaxfused)}


@FORMATS
@DIRECTIONS
def test_a_run_of_each_optimizer_resumes_under_the_other_library(
    tmp_path, family_steps, save_and_restore, first, second
):
    tx, names = family(first)
    params, *gradients = (dict.fromkeys(names, ref.draw([(3, 4)], seed=i)) for i in range(5))
    saved = advance(family_steps[first], (params, tx.init(params)), gradients[:2])
    restored = save_and_restore(tmp_path, saved, blank(family(second)[0], params))
    ref.assert_same_bits(restored, saved)
    ref.assert_close(
        advance(family_steps[second], restored, gradients[2:]),
        advance(family_steps[first], saved, gradients[2:]),
    )


@FORMATS
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path, kernels, save_and_restore):
    """The rounding noise, the signs of zero in a dampened trace and the loss scale all carry on."""

    def start(like):
        dampened = jaxfused.sgd(0.1, 0.9, dampening=0.5)
        inner = optax.partition({True: clip_adamw(jaxfused), False: dampened}, matrices)
        tx = jaxfused.skip_nonfinite(inner, loss_scale=jaxfused.DynamicScale(4.0, 2))
        return tx, kernels.compile(optax_step(tx), like, tx.init(like), like)

    params, gradients = ref.problem([(8, 24), (8, 24), (24,)], ["float32", *["bfloat16"] * 2], 7)
    for grads in gradients[:4]:
        grads["leaf0002"] = grads["leaf0002"].at[0].set(0)
    gradients[2]["leaf0000"] = gradients[2]["leaf0000"].at[0, 0].set(jnp.inf)
    tx, step = start(params)
    saved = advance(step, (params, tx.init(params)), gradients[:4])
    unbroken = advance(step, saved, gradients[4:])
    assert optax.tree.get(unbroken[1], "skipped") == 1

    tx, step = start(params)
    restored = save_and_restore(tmp_path, saved, blank(tx, params))
    ref.assert_same_bits(advance(step, restored, gradients[4:]), unbroken)


def on_mesh(tree, shape, specs):
    """Shards each leaf by `specs[leaf.ndim]`."""
    mesh = jax.make_mesh(shape, ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, specs[x.ndim])), tree)


@FORMATS
@DIRECTIONS
def test_a_run_resumes_on_another_mesh(tmp_path, save_and_restore, first, second):
    params, gradients = ref.problem(SHAPES, steps=2)
    before, after = clip_adamw(first), clip_adamw(second)
    carry = on_mesh((params, before.init(params)), (8, 1), [P(), P("x"), P("x")])
    saved = jax.jit(optax_step(before))(*carry, gradients[0])
    like = on_mesh(blank(after, params), (2, 4), [P(), P("y"), P("x", "y")])
    got = jax.jit(optax_step(after))(*save_and_restore(tmp_path, saved, like), gradients[1])
    ref.assert_close(got, ref.with_optax(clip_adamw(optax), params, gradients))
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(like), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
