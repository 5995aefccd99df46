"""Lets a traced function change Flax NNX objects in place, as `optimizer.update` does.

As pytrees they would lose their changes, their identity, and which variables they share. So they
go in and out as in NNX's own transformations.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxfused._types import PyTree

# It gets a pure function and its arguments, and calls it on copies of them.
Call = Callable[[Callable[..., Any], Any, Any], Any]
Objects = dict[int, Any]  # By their position among a tree's leaves.


def _parted(nnx: Any, tree: PyTree) -> tuple[Objects, PyTree]:
    """A tree's objects, and the tree with 0 in their place."""
    kinds = nnx.Pytree | nnx.Variable
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, kinds))
    found = {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}
    others = [0 if i in found else x for i, x in enumerate(leaves)]
    return found, jax.tree.unflatten(structure, others)


def _joined(objects: Objects, rest: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(rest)
    return jax.tree.unflatten(structure, [objects.get(i, x) for i, x in enumerate(leaves)])


def _contents(nnx: Any, own: Any) -> tuple[Any, list[Any]]:
    """An object's structure, and all in it that has an identity. A clone has the same arrays."""
    arrays, structure = jax.tree.flatten(nnx.split(own))
    parts = (x for _, x in nnx.iter_graph(own) if isinstance(x, nnx.Pytree | nnx.Variable))
    return structure, [*arrays, *parts]


def _is_same(old: tuple[Any, list[Any]], new: tuple[Any, list[Any]]) -> bool:
    return old[0] == new[0] and all(map(operator.is_, old[1], new[1]))


def call_with_changes(call: Call, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`call(fn, args, kwargs)`, after which the objects are as `fn` left their copies."""
    nnx: Any = sys.modules.get("flax.nnx")  # Flax is optional. Without it there are no objects.
    objects, rest = _parted(nnx, (args, kwargs)) if nnx else ({}, None)
    if not objects:
        return call(fn, args, kwargs)
    tag = object()

    def pure(state: PyTree, rest: PyTree) -> PyTree:
        with nnx.merge_context(tag, True) as context:
            copies = context.merge(graph, state)
        before = {i: _contents(nnx, x) for i, x in copies.items()}
        args, kwargs = _joined(copies, rest)
        returned, rest = _parted(nnx, fn(*args, **kwargs))
        # NNX refuses to write to an object from outside the `jit`, even its own values.
        unchanged = {id(x): i for i, x in copies.items() if _is_same(before[i], _contents(nnx, x))}
        passed = {at: unchanged[id(x)] for at, x in returned.items() if id(x) in unchanged}
        changed = (
            {i: x for i, x in own.items() if id(x) not in unchanged} for own in (copies, returned)
        )
        with nnx.split_context(tag) as context:
            return context.split(tuple(changed)), passed, rest

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graph, state = context.split(objects)
        changes, passed, rest = call(pure, (state, rest), {})
        with nnx.merge_context(tag, False) as context:
            _, returned = context.merge(*changes)
    return _joined(returned | {at: objects[i] for at, i in passed.items()}, rest)
