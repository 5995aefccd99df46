"""Refuses labels and masks that go by a dtype which a wrapper hides.

optax calls a function that makes them on the gradients, at each step. Inside a wrapper that widens
gradients, it would put a leaf in another group than its user meant, and could train a frozen one.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.tree_util import GetAttrKey

from jaxfused import _trees
from jaxfused._types import Params


@dataclasses.dataclass(eq=False)
class _Box:
    """Around a leaf, as Flax's are. It notes each label or flag that is mapped into it."""

    value: Any
    seen: Callable[[Any], None]

    def __post_init__(self) -> None:
        if isinstance(self.value, str | int):
            self.seen(self.value)


jax.tree_util.register_pytree_with_keys(
    _Box,
    lambda box: ([(GetAttrKey("value"), box.value)], box.seen),
    lambda seen, children: _Box(next(iter(children)), seen),
)


def _choices(init: Callable[[Any], Any], params: Params) -> set[tuple[Any, Any]]:
    """What is masked in the state, and each leaf's labels, which show the groups with no state."""
    (arrays, skeleton), seen = _trees.split(params), set[tuple[Any, Any]]()

    def note(where: object, what: object) -> None:
        seen.add((where, what))

    def record(arrays: list[Any]) -> None:
        # An `init` may fail in any way without values, or on boxes. What came before counts.
        with contextlib.suppress(Exception):
            for path in _trees.masked_paths(init(skeleton.fill(arrays))):
                note(path, "masked")
            init(skeleton.fill([_Box(x, functools.partial(note, i)) for i, x in enumerate(arrays)]))

    jax.eval_shape(record, arrays)
    return seen


def check_blind_to(
    widen: Callable[[Any], Any], inner: optax.GradientTransformation, params: Params, wrapper: str
) -> None:
    """Raises if `inner` groups the parameters otherwise once they are widened."""
    arrays, _ = _trees.split(params)
    if [x.dtype for x in jax.eval_shape(widen, arrays)] == [x.dtype for x in arrays]:
        return
    if _choices(inner.init, params) != _choices(lambda x: inner.init(widen(x)), params):
        raise ValueError(
            f"A function in `inner` of `{wrapper}` makes labels or a mask by dtype, but will be "
            "shown float32 in place of 16 bits. Pass its result for the parameters instead, as in "
            "`optax.partition(transforms, labels(params))`."
        )
