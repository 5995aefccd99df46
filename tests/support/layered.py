"""A small model with a tied embedding, whose layers are stacked or unrolled, and its train step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxfused
from jaxfused.fusion.backward import program
from jaxfused.fusion.finding import roles
from jaxfused.internals import jaxprs
from tests.support import references as ref

LAYERS, WIDTH, HIDDEN, WORDS = 3, 32, 64, 40
TOKENS = np.arange(8) * 7 % WORDS


def stack(dtype="float32", seed=0):
    shapes = [(LAYERS, WIDTH, HIDDEN), (LAYERS, HIDDEN, WIDTH), (LAYERS, WIDTH)]
    return dict(
        zip(("up", "down", "gain"), ref.draw(shapes, dtype, seed, 0.2).values(), strict=True)
    )


def parameters(dtype="float32", unrolled=False):
    layers = stack(dtype)
    if unrolled:
        layers = [{k: x[i] for k, x in layers.items()} for i in range(LAYERS)]
    (embedding,) = ref.draw([(WORDS, WIDTH)], dtype, 9, 0.5).values()
    return {"embedding": embedding, "layers": layers}


def dot(x, w):
    return jnp.dot(x, w.astype(x.dtype), precision="highest")


def layer(x, w):
    return x + dot(jnp.tanh(dot(x * (1 + w["gain"].astype(x.dtype)), w["up"])), w["down"])


def scanned(x, layers, layer=layer, **options):
    return lax.scan(lambda x, w: (layer(x, w), None), x, layers, **options)[0]


def unrolled(x, layers):
    for w in layers:
        x = layer(x, w)
    return x


def loss_with(body):
    def loss(params, tokens):
        x = body(params["embedding"].astype("float32")[tokens], params["layers"])
        logits = dot(x, params["embedding"].T)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, 1)).mean()

    return loss


def train_step(tx, body=scanned, log=lambda grads, updates, params: ()):
    def step(params, state, tokens):
        value, grads = jax.value_and_grad(loss_with(body))(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value, log(grads, updates, params)

    return step


def in_backward(step, **options):
    return jaxfused.fuse_fn(step, in_backward=True, **options)


def train(step, params, state, tokens=TOKENS, steps=3):
    """All results of the last step."""
    for _ in range(steps):
        params, state, *logged = step(params, state, tokens)
    return params, state, logged


def backward_scans(step, *args):
    """For each, the size of the largest array that it stacks."""
    scans = (x for x in jaxprs.equations(jax.make_jaxpr(step)(*args)) if x.primitive.name == "scan")
    return [
        max((v.aval.size for v in program.scan_results(x, x.outvars).stacks), default=0)
        for x in scans
        if roles.is_backward(x)
    ]
