"""Train steps in the shapes that public code bases give them, all with stock optax.

Each function in `SHAPES` returns a `Shape`, whose step maps a carry and a batch to the next carry
and what it logs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.support.optimizers import matrices

WIDTH = 40  # A matrix is larger than what the planner takes for a table.
SHAPES = {}


class Shape(NamedTuple):
    step: object
    carry: object
    launches: int
    passes: int  # How often the launches go over each parameter.
    models: int = 1  # Trees of parameters that are trained.


def shape(make):
    SHAPES[make.__name__] = make
    return make


def model(seed=0, layers=2):
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return jnp.asarray(rng.normal(size=shape) / 8, "float32")

    return [{"w": draw(WIDTH, WIDTH), "b": draw(WIDTH)} for _ in range(layers)]


PARAMETERS = 2 * (WIDTH**2 + WIDTH)


def batch(seed=0):
    """Its activations are as large as a matrix of the model."""
    return np.random.default_rng(100 + seed).normal(size=(WIDTH, WIDTH)).astype("float32")


def forward(params, x):
    for layer in params:
        x = x + jnp.tanh(x @ layer["w"] + layer["b"][None])
    return x


def loss(params, x):
    return jnp.mean((forward(params, x) - jnp.sin(x)) ** 2)


def adamw(rate=0.01):
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(rate, eps=1e-4))


def start(tx, params=None):
    params = params or model()
    return params, jax.tree.map(jnp.copy, tx.init(params))


def update(tx, carry, grads):
    updates, state = tx.update(grads, carry[1], carry[0])
    return optax.apply_updates(carry[0], updates), state


def train(tx, carry, x, loss=loss):
    value, grads = jax.value_and_grad(loss)(carry[0], x)
    return update(tx, carry, grads), value


def _plain(tx, launches=2, passes=2, **options):
    return Shape(functools.partial(train, tx, **options), start(tx), launches, passes)


def _around(step, launches=2, passes=2):
    return Shape(step, start(adamw()), launches, passes)


@shape
def plain():
    return _plain(adamw())


@shape
def sgd():
    return _plain(optax.sgd(0.1), 1, 1)


@shape
def logged_norms():
    def step(carry, x):
        grads = jax.grad(loss)(carry[0], x)
        updates, state = adamw().update(grads, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        trees = grads, updates, params
        by_leaf = jax.tree.map(jnp.linalg.norm, trees)
        return (params, state), ([optax.tree.norm(tree) for tree in trees], by_leaf)

    return _around(step)


@shape
def later_links():
    schedule = optax.warmup_cosine_decay_schedule(0.001, 0.01, 2, 10)
    tx = optax.chain(
        optax.scale_by_adam(eps=1e-4),
        optax.add_decayed_weights(0.1, matrices),
        optax.masked(optax.scale(0.1), lambda tree: jax.tree.map(lambda x: x.ndim < 2, tree)),
        optax.scale_by_schedule(schedule),
        optax.scale(-1),
    )
    return _plain(tx, 2, 1)


@shape
def without_params():
    tx = optax.adam(0.01, eps=1e-4)

    def step(carry, x):
        updates, state = tx.update(jax.grad(loss)(carry[0], x), carry[1])
        return (optax.apply_updates(carry[0], updates), state), ()

    return Shape(step, start(tx), 1, 1)


@shape
def multi_steps():
    return _plain(optax.MultiSteps(adamw(), 2))


@shape
def accumulated_by_scan():
    def step(carry, x):
        def add(total, x):
            return optax.tree.add(total, jax.grad(loss)(carry[0], x)), None

        total, _ = lax.scan(add, optax.tree.zeros_like(carry[0]), x.reshape(4, -1, WIDTH))
        return update(adamw(), carry, optax.tree.scale(1 / 4, total)), ()

    return _around(step)


@shape
def averaged_by_scan():
    def step(carry, x):
        def add(mean, item):
            grads = jax.grad(loss)(carry[0], item[1])
            return jax.tree.map(lambda m, g: m + (g - m) / item[0], mean, grads), None

        items = jnp.arange(1.0, 5), x.reshape(4, -1, WIDTH)
        return update(adamw(), carry, lax.scan(add, optax.tree.zeros_like(carry[0]), items)[0]), ()

    return _around(step)


@shape
def accumulated_in_python():
    def step(carry, x):
        grads = [optax.tree.scale(1 / 4, jax.grad(loss)(carry[0], x)) for x in jnp.split(x, 4)]
        return update(adamw(), carry, optax.tree.add(*grads)), ()

    return _around(step)


@shape
def apply_if_finite():
    return _plain(optax.apply_if_finite(adamw(), 5))


@shape
def guarded_and_printed():
    def shown(updates, params):
        jax.debug.print("A good step")
        return updates

    return _plain(optax.apply_if_finite(optax.chain(adamw(), optax.stateless(shown)), 5))


@shape
def spikes_skipped():
    def step(carry, x):
        value, grads = jax.value_and_grad(loss)(carry[0], x)
        return lax.cond(value < 0.89, lambda: update(adamw(), carry, grads), lambda: carry), value

    return _around(step)


@shape
def spikes_skipped_aloud():
    def step(carry, x):
        def skip():
            jax.debug.print("Skipped a loss of {}", value)
            return carry

        value, grads = jax.value_and_grad(loss)(carry[0], x)
        return lax.cond(value < 0.89, lambda: update(adamw(), carry, grads), skip), value

    return _around(step)


@shape
def every_other_step():
    def step(carry, x):
        count, inner = carry
        grads = jax.grad(loss)(inner[0], x)
        inner = lax.cond(count % 2, lambda: inner, lambda: update(adamw(), inner, grads))
        return (count + 1, inner), ()

    return Shape(step, (jnp.int32(0), start(adamw())), 2, 2)


@shape
def dynamic_scale():
    from flax.training.dynamic_scale import DynamicScale

    def step(carry, x):
        scale, old = carry
        scale, is_finite, value, grads = scale.value_and_grad(loss)(old[0], x)
        new = jax.tree.map(
            functools.partial(jnp.where, is_finite), update(adamw(), old, grads), old
        )
        return (scale, new), value

    scale = DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(1024))
    return Shape(step, (scale, start(adamw())), 2, 2)


@shape
def average_and_target():
    def step(carry, x):
        inner, average, target = carry
        goal = forward(target, x)
        inner, value = train(adamw(), inner, x, lambda p, x: jnp.mean((forward(p, x) - goal) ** 2))
        average = optax.incremental_update(inner[0], average, 0.1)
        return (inner, average, optax.incremental_update(carry[0][0], target, 0.01)), value

    return Shape(step, (start(adamw()), model(1), model(2)), 2, 2)


@shape
def evaluated_afterwards():
    def step(carry, x):
        carry, _ = train(adamw(), carry, x)
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *carry[0])
        scanned, _ = lax.scan(lambda x, layer: (forward([layer], x), None), x, stacked)
        return carry, (loss(carry[0], x), forward(carry[0], x) - x, scanned)

    return _around(step)


@shape
def gradient_of_a_jit():
    return _plain(adamw(), loss=jax.jit(loss))


@shape
def with_unused_parameters():
    return _plain(optax.adamw(0.01, eps=1e-4), 2, 1, loss=lambda params, x: loss(params[:1], x))


@shape
def by_vjp():
    def step(carry, x):
        outputs, pull = jax.vjp(lambda params: forward(params, x), carry[0])
        return update(adamw(), carry, *pull((outputs - jnp.sin(x)) / x.size)), outputs - x

    return _around(step)


@shape
def two_optimizers():
    def step(carry, x):
        first, _ = train(adamw(), carry[0], x)
        second, value = train(adamw(0.02), carry[1], forward(first[0], x))
        return (first, second), value

    return Shape(step, (start(adamw()), start(adamw(), model(1))), 4, 2, models=2)


@shape
def two_steps_unrolled():
    def step(carry, x):
        return train(adamw(), train(adamw(), carry, x)[0], -x)

    return _around(step, 4, 2)._replace(models=2)


@shape
def groups_of_rates():
    params = model(layers=12)
    labels = jax.tree.unflatten(jax.tree.structure(params), range(24))
    groups = optax.partition({i: optax.adamw(0.01 * 0.9**i, eps=1e-4) for i in range(24)}, labels)
    tx = optax.chain(optax.clip_by_global_norm(0.5), groups)
    return Shape(functools.partial(train, tx), start(tx, params), 2, 2, models=6)


@shape
def metrics_from_a_link():
    def step(carry, x):
        metrics = {}

        def measure(updates, params):
            metrics["update"] = optax.tree.norm(updates)
            return updates

        return train(optax.chain(adamw(), optax.stateless(measure)), carry, x)[0], metrics

    return Shape(step, start(optax.chain(adamw(), optax.identity())), 2, 2)


@shape
def printed():
    def step(carry, x):
        value, grads = jax.value_and_grad(loss)(carry[0], x)
        jax.debug.print("Gradient {}", optax.tree.norm(grads), ordered=True)
        jax.debug.callback(lambda _: None, value)
        return update(adamw(), carry, grads), value

    return _around(step)


@shape
def in_a_jit():
    return _around(jax.jit(functools.partial(train, adamw())))


@shape
def update_in_a_jit():
    tx = optax.apply_if_finite(adamw(), 5)
    return _plain(optax.GradientTransformation(tx.init, jax.jit(tx.update)))


@shape
def applied_outside_its_jit():
    @jax.jit
    def updates_of(carry, x):
        return adamw().update(jax.grad(loss)(carry[0], x), carry[1], carry[0])

    def step(carry, x):
        updates, state = jax.jit(lambda *args: updates_of(*args))(carry, x)
        return (optax.apply_updates(carry[0], updates), state), ()

    return _around(step)


@shape
def in_a_scan():
    return _around(lambda carry, x: lax.scan(plain().step, carry, x.reshape(2, -1, WIDTH)))


@shape
def in_a_while_loop():
    def step(carry, x):
        def body(counted):
            return counted[0] + 1, train(adamw(), counted[1], x)[0]

        return lax.while_loop(lambda counted: counted[0] < 2, body, (0, carry))[1], ()

    return _around(step)


@shape
def in_a_cond():
    def step(carry, x):
        return lax.cond(x[0, 0] > 0, plain().step, lambda carry, x: (carry, x[0, 0]), carry, x)

    return _around(step)


@shape
def run_over_seeds():
    def run(params, x):
        (params, _), losses = in_a_scan().step((params, adamw().init(params)), x)
        return params, losses

    seeds = jax.tree.map(lambda *xs: jnp.stack(xs), *map(model, range(3)))
    return Shape(jax.vmap(run, (0, None)), seeds, 2, 2, models=3)
