"""Meshes, and the ways to run one step on them."""

import collections
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.support.backends import optax_step

MODES = ["auto", "explicit", "in_shardings", "shard_map", "pmap"]


def grid(first, second=None):
    kinds = first, second or first
    return jax.make_mesh((4, 2), ("data", "model"), kinds, devices=jax.devices("cpu"))


def line(devices=None, kind=AxisType.Auto):
    devices = devices or jax.devices("cpu")
    return jax.make_mesh((len(devices),), ("x",), (kind,), devices=devices)


def place(tree, mesh, specs):
    """A flat dictionary, with a spec for each leaf in order."""
    shardings = {key: NamedSharding(mesh, spec) for key, spec in zip(tree, specs, strict=True)}
    return jax.device_put(tree, shardings)


_COLLECTIVES = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def collectives(compiled):
    return collections.Counter(re.findall(rf" ({_COLLECTIVES})(?:-start)?\(", compiled.as_text()))


def elements_moved(compiled):
    """The size of the results of all collectives."""
    results = " ".join(re.findall(rf"= (.*) (?:{_COLLECTIVES})\(", compiled.as_text()))
    shapes = re.findall(r"\[([\d,]*)\]", results)
    return sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


def clip_adamw_in(mode, devices, params, grads, rate=0.1):
    """A step, its arguments, options for `jit`, and what makes whole arrays of its results.

    `pmap` replicates and takes the mean gradient. The other modes shard every leaf's rows.
    """
    clip = jaxfused.clip_by_global_norm(1.0, axis_name="x" if mode == "shard_map" else None)
    tx = optax.chain(clip, jaxfused.adamw(rate))
    step, args = optax_step(tx), jax.device_get((params, tx.init(params), grads))
    mesh = line(devices, AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    specs = jax.tree.map(lambda x: P("x") if x.ndim else P(), args)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    if mode == "in_shardings":
        return step, args, {"in_shardings": shardings}, jax.device_get
    if mode == "pmap":
        mapped = jax.pmap(
            lambda params, state, grads: step(params, state, jax.lax.pmean(grads, "x")),
            "x",
            devices=devices,
        )
        stacked = jax.tree.map(lambda x: np.stack([x] * len(devices)), args)
        stacked = jax.device_put(stacked, NamedSharding(mesh, P("x")))
        return mapped, stacked, {}, lambda tree: jax.tree.map(lambda x: np.asarray(x)[-1], tree)
    if mode == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[:2])
    return step, jax.device_put(args, shardings), {}, jax.device_get


def default_device():
    return list(jnp.zeros(()).devices())
