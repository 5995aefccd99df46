"""Saves a tree with each library, and restores it into one like it."""

import equinox as eqx
import jax
import orbax.checkpoint as ocp
from flax import serialization


def with_orbax(folder, saved, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run", like)


def with_flax(folder, saved, like):
    return placed_like(serialization.from_bytes(like, serialization.to_bytes(saved)), like)


def with_equinox(folder, saved, like):
    eqx.tree_serialise_leaves(folder / "run.eqx", saved)
    return placed_like(eqx.tree_deserialise_leaves(folder / "run.eqx", like), like)


def placed_like(tree, like):
    return jax.device_put(tree, jax.tree.map(lambda x: x.sharding, like))
