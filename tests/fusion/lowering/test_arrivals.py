"""Launches are cut in the order in which a backward pass makes the gradients."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxfused
from jaxfused.fusion.matrices import rounds
from jaxfused.fusion.planning import cuts
from tests.support import references as ref
from tests.support.backends import lower_for_cuda, optax_step

pytestmark = pytest.mark.usefixtures("standard_promotion")

# In the model's order, which is not the tree's. Each has a size of its own.
WIDTHS = {"c": (8, 9), "a": (9, 10), "d": (10, 11), "b": (11, 8)}
PARAMS = dict(zip(WIDTHS, ref.draw(list(WIDTHS.values()), scale=0.3).values(), strict=True))


@pytest.fixture(autouse=True)
def two_leaves_a_launch(monkeypatch):
    monkeypatch.setattr(cuts, "MOST_WAITING_BYTES", 4 * 200)


def loss(params):
    x = jnp.ones((2, 8))
    for name in WIDTHS:
        x = jnp.tanh(jnp.dot(x, params[name], precision="highest"))
    return jnp.sum(x**2)


def scanned(params):
    return lax.scan(lambda total, _: (total + loss(params), None), 0.0, length=2)[0]


def train_step(tx, loss=loss, wrap=lambda f: f):
    return lambda params, state: wrap(optax_step(tx))(params, state, jax.grad(loss)(params))


def in_a_loop(step):
    return lambda *carry: lax.fori_loop(0, 2, lambda _, x: step(*x), carry)


LATE, EARLY = 11 * 8 + 10 * 11, 9 * 10 + 8 * 9
STEPS = {
    "plain": (lambda lib: train_step(lib.adam(0.1)), [LATE, EARLY]),
    "jitted loss": (lambda lib: train_step(lib.adam(0.1), jax.jit(loss)), [LATE, EARLY]),
    "jitted update": (lambda lib: train_step(lib.adam(0.1), wrap=jax.jit), [LATE, EARLY]),
    "in a loop": (lambda lib: in_a_loop(train_step(lib.adam(0.1))), [LATE, EARLY]),
    "norms of leaves": (lambda lib: train_step(lib.lamb(0.1)), [LATE, EARLY] * 2),
    "gradients from a scan": (lambda lib: train_step(lib.adam(0.1), scanned), [LATE + EARLY]),
}


@pytest.mark.parametrize("name", STEPS)
def test_launches_follow_the_gradients_and_give_optaxs_numbers(kernels, name):
    make, elements = STEPS[name]
    args = PARAMS, (optax.lamb if "norms" in name else optax.adam)(0.1).init(PARAMS)
    ref.assert_close(kernels.run(make(jaxfused), *args), jax.jit(make(optax))(*args), 1e-4)
    assert [launch.elements for launch in kernels.launches] == elements


def test_what_waits_for_a_global_norm_is_one_launch_and_a_logged_norm_is_shared(kernels):
    tx = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.adam(0.1))

    def step(params, state):
        grads = jax.grad(loss)(params)
        return optax_step(tx)(params, state, grads), jaxfused.global_norm(grads)

    _, norm = kernels.run(step, PARAMS, tx.init(PARAMS))
    ref.assert_close(norm, optax.tree.norm(jax.grad(loss)(PARAMS)))
    assert [x.elements for x in kernels.launches] == [LATE, EARLY, LATE + EARLY]


def test_gradients_that_are_there_from_the_start_take_one_launch(emulated):
    emulated.train(jaxfused.adam(0.1), PARAMS, [PARAMS], launches=1)


def logging_a_norm(tx):
    def step(params, state):
        grads = jax.grad(loss)(params)
        return optax.tree.norm(grads), optax_step(tx)(params, state, grads)

    return step


@pytest.mark.parametrize(
    ("step", "is_ordered"),
    [
        *((STEPS[x][0](jaxfused), True) for x in ("jitted loss", "jitted update", "in a loop")),
        (STEPS["gradients from a scan"][0](jaxfused), False),
        (logging_a_norm(jaxfused.adam(0.1)), False),
    ],
)
def test_parts_are_put_in_order_unless_something_else_reads_the_gradients(step, is_ordered):
    state = optax.adam(0.1).init(PARAMS)
    lowered = lower_for_cuda(jax.jit(step, donate_argnums=(0, 1)), PARAMS, state)
    assert ("AllocateBuffer" in lowered.as_text()) == is_ordered  # The decoy.


@pytest.mark.parametrize(("name", "is_ordered"), [("sgd", False), ("adam", True)])
def test_parts_are_put_in_order_only_if_one_outweighs_the_others(monkeypatch, name, is_ordered):
    """With a launch for each leaf, the largest has 110 elements and the others 250."""
    monkeypatch.setattr(cuts, "MOST_WAITING_BYTES", 1)
    tx = getattr(jaxfused, name)(0.1)
    step = jax.jit(train_step(tx), donate_argnums=(0, 1))
    text = lower_for_cuda(step, PARAMS, tx.init(PARAMS)).as_text()
    assert ("AllocateBuffer" in text) == is_ordered


@pytest.mark.parametrize("clip", [False, True])
def test_each_large_stack_from_a_scan_is_written_by_a_launch_of_its_own(kernels, clip):
    params = list(ref.draw([(3, 9, 9), (3, 9, 9), (3, 9), (3, 9)], scale=0.3).values())

    def stacked(params):
        def layer(x, w):
            return jnp.tanh(jnp.dot(x, w[0] * w[1], precision="highest") * w[2] + w[3]), None

        return jnp.sum(lax.scan(layer, jnp.ones((2, 9)), params)[0] ** 2)

    ours, theirs = (
        optax.chain(*[lib.clip_by_global_norm(0.1)] * clip, lib.adam(0.1))
        for lib in (jaxfused, optax)
    )
    args = params, theirs.init(params)
    got = kernels.run(train_step(ours, stacked), *args)
    ref.assert_close(got, jax.jit(train_step(theirs, stacked))(*args), 1e-4)
    assert [x.elements for x in kernels.launches] == [540] * clip + [243, 243, 54]


def test_the_order_yields_to_that_of_soaps_batches(monkeypatch):
    """A tie would otherwise read an array that a launch of an earlier batch has overwritten."""
    for name in "_IN_ORDER_BYTES", "_AT_ONCE_BYTES":
        monkeypatch.setattr(rounds, name, 1024)
    matrices = {"c": (16, 17), "a": (17, 18), "d": (18, 16)}
    params = {k: jnp.ones(x) for k, x in (matrices | {"emb": (2048, 16), "bias": (16,)}).items()}
    on_xla = optax.stateless_with_tree_map(lambda update, _: jnp.cumsum(update, 0))
    parts = {True: optax.chain(jaxfused.scale_by_soap(), on_xla), False: optax.adamw(0.01)}
    tx = jaxfused.fuse(optax.partition(parts, {name: name in matrices for name in params}))

    def embedded(params):
        x = params["emb"][jnp.arange(16)]
        for name in matrices:
            x = jnp.tanh(x @ params[name])
        return jnp.sum((x + params["bias"]) ** 2)

    step = jax.jit(train_step(tx, embedded), donate_argnums=(0, 1))
    assert "AllocateBuffer" in lower_for_cuda(step, params, tx.init(params)).as_text()
