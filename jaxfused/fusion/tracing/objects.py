"""Lets a traced function change Flax NNX objects in place, as `optimizer.update` does."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxfused import _trees

# It gets a pure function and its arguments, and calls it on copies of them.
Call = Callable[[Callable[..., Any], Any, Any], Any]


def call_with_changes(call: Call, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`call(fn, args, kwargs)`, after which NNX objects hold what `fn` put in their copies.

    As pytrees they would lose which variables they share, such as tied weights or an `Rngs`.
    """
    nnx = sys.modules.get("flax.nnx")  # Flax is optional, and without it there are no such objects.

    def is_object(x: Any) -> bool:
        return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten((args, kwargs), is_object)
    objects = {i: x for i, x in enumerate(leaves) if is_object(x)}
    if nnx is None or not objects:
        return call(fn, args, kwargs)
    graph, state = nnx.split(objects)

    def pure(state: Any, others: list[Any]) -> tuple[Any, Any]:
        copies, before = nnx.merge(graph, state), _trees.by_path(state)
        filled = [copies.get(i, x) for i, x in enumerate(others)]
        args, kwargs = jax.tree.unflatten(structure, filled)
        result = fn(*args, **kwargs)
        new_graph, new_state = nnx.split(copies)
        if new_graph != graph:
            raise ValueError(
                "The fused function changed more of an NNX object than its variables' values, as "
                "`sow` or `model.eval()` does, and the change would be lost. Make it outside the "
                "function or undo it inside, as with `nnx.pop`."
            )
        paths = {at for at, x in _trees.by_path(new_state).items() if x is not before[at]}
        return result, jax.tree.map_with_path(lambda at, x: x if at in paths else None, new_state)

    others = [None if is_object(x) else x for x in leaves]
    result, changes = call(pure, (state, others), {})
    changed = [(path, x) for path, x in nnx.to_flat_state(changes) if jax.tree.leaves(x)]
    nnx.update(objects, nnx.from_flat_state(changed))
    return result
