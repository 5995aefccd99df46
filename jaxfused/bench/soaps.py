"""SOAP's contestants. optax has none, so a plain one, leaf by leaf, stands under its name."""

import importlib.util
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxfused
from jaxfused._types import Params, PyTree, Updates
from jaxfused.bench import workloads
from jaxfused.bench.workloads import Step

PERIOD = 10
# The contestants from that package: at its default, and at its fastest.
SOAP_JAX = {"SOAP_JAX": lax.Precision.HIGHEST, "SOAP_JAX-tf32": lax.Precision.DEFAULT}
_RATE, _DECAY, _EPS = 3e-3, 0.95, 1e-8


class _Matrix(NamedTuple):
    """The lists are for its rows and columns. Only `nu` is in the bases, which are columns."""

    mu: jax.Array
    nu: jax.Array
    statistics: list[jax.Array]
    bases: list[jax.Array]


def _first_bases(state: _Matrix) -> _Matrix:
    return state._replace(bases=[jnp.linalg.eigh(x)[1][:, ::-1] for x in state.statistics])


def _next_bases(state: _Matrix) -> _Matrix:
    nu, bases = state.nu, []
    for axis, (statistic, basis) in enumerate(zip(state.statistics, state.bases, strict=True)):
        power = statistic @ basis
        order = jnp.argsort(-(basis * power).sum(0))
        nu = nu.take(order, axis)
        bases.append(jnp.linalg.qr(power[:, order])[0])
    return state._replace(nu=nu, bases=bases)


def _start(x: jax.Array) -> _Matrix:
    zeros, bases = jnp.zeros_like, [jnp.eye(n, dtype=x.dtype) for n in x.shape]
    return _Matrix(zeros(x), zeros(x), list(map(zeros, bases)), bases)


def _step(grad: jax.Array, state: _Matrix, count: jax.Array) -> tuple[jax.Array, _Matrix]:
    def average(old: jax.Array, new: jax.Array) -> jax.Array:
        return _DECAY * old + (1 - _DECAY) * new

    (left, right), seen = state.bases, jnp.where(count > 1, grad, 0)
    mu, nu = average(state.mu, seen), average(state.nu, (left.T @ seen @ right) ** 2)
    correction = 1 - _DECAY**count
    rotated = left.T @ mu @ right / correction / (jnp.sqrt(nu / correction) + _EPS)
    statistics = list(map(average, state.statistics, (grad @ grad.T, grad.T @ grad)))
    return left @ rotated @ right.T, _Matrix(mu, nu, statistics, state.bases)


def plain(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """SOAP as the paper gives it, with the library's QR, and Adam for all but matrices."""

    def init(params: Params) -> Any:
        return jnp.int32(0), list(map(_start, jax.tree.leaves(params)))

    def update(updates: Updates, state: PyTree, params: Params = None) -> Any:
        count, (grads, tree) = state[0] + 1, jax.tree.flatten(updates)
        new, states = zip(*map(_step, grads, state[1], [count] * len(grads)), strict=True)
        branches = [
            lambda x, f=f: list(map(f, x)) for f in (lambda x: x, _first_bases, _next_bases)
        ]
        which = jnp.where(count == 1, 1, 2 * (count % PERIOD == 0))
        return jax.tree.unflatten(tree, new), (count, lax.switch(which, branches, states))

    links = {
        True: optax.GradientTransformation(init, update),
        False: optax.scale_by_adam(_DECAY, _DECAY, _EPS),
    }
    both = optax.partition(links, lambda tree: jax.tree.map(lambda x: x.ndim == 2, tree))
    return optax.chain(both, optax.scale_by_learning_rate(learning_rate))


def _with_noise(tx: optax.GradientTransformation) -> Step:
    """One gradient over and over would leave a refresh nothing to do."""
    init, run, *_ = workloads.unchanged(tx)

    def noisy(carry: PyTree, grads: Updates) -> Any:
        *rest, count = carry
        frequency = 3000.0 * (1 + count % 64)
        return *run(rest, [x + 0.004 * jnp.sin(frequency * x) for x in grads]), count + 1

    return Step(lambda params: (*init(params), jnp.int32(0)), noisy)


def _steps() -> dict[str, Step]:
    optimizers = {
        "optax": plain(_RATE),
        "jaxfused": jaxfused.soap(_RATE),
        "bfloat16": jaxfused.soap(_RATE, precision="bfloat16"),
    }
    if importlib.util.find_spec("soap_jax"):
        soap = importlib.import_module("soap_jax").soap
        optimizers |= {name: soap(_RATE, precision=x) for name, x in SOAP_JAX.items()}
    return {name: _with_noise(tx) for name, tx in optimizers.items()}


WORKLOAD = workloads.Workload(_steps, None, period=PERIOD)
