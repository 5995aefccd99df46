"""SOAP's state. Pickles name this module, so its classes stay here."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
from jax.tree_util import KeyPath

from jaxfused import _trees
from jaxfused._types import PyTree


class Side(NamedTuple):
    """The state for a matrix's rows or columns. Both have the shape `(*stack, length, length)`.

    The basis `B` has an eigenvector in each row. The statistic `A` is kept in it, as `B A B'`.
    """

    statistic: jax.Array
    basis: jax.Array


class Sides(NamedTuple):
    """Of one leaf. A side that is not preconditioned is None."""

    rows: Side | None = None
    columns: Side | None = None

    def by_name(self) -> dict[str, Side]:
        return {name: side for name, side in self._asdict().items() if side is not None}


class SoapState(NamedTuple):
    """Adam's state, in each matrix's bases, and a tree like the parameters with their `Sides`."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    sides: PyTree


def _is_sides(node: PyTree) -> bool:
    return isinstance(node, Sides)


def _is_box(node: PyTree) -> bool:
    is_flaxs = hasattr(node, "unbox") or hasattr(type(node), "get_metadata")
    return is_flaxs and len(jax.tree.leaves(node, _is_sides)) == 1


def unboxed(sides: PyTree) -> PyTree:
    """Flax's boxes say how a parameter's axes are sharded, which are not those of its sides."""
    return jax.tree.map(
        lambda x: jax.tree.leaves(x, _is_sides)[0],
        sides,
        is_leaf=lambda x: _is_sides(x) or _is_box(x),
    )


def with_sides(state: SoapState, new: Mapping[KeyPath, Sides]) -> SoapState:
    tree = jax.tree.structure(state.sides, _is_sides)
    return state._replace(
        sides=jax.tree.unflatten(tree, (sides_by_path(state) | dict(new)).values())
    )


def sides_by_path(state: SoapState) -> dict[KeyPath, Sides]:
    """By the paths of the parameters, which may be longer by a box."""
    return dict(zip(_trees.by_path(state.mu), jax.tree.leaves(state.sides, _is_sides), strict=True))


def groups_in(tree: PyTree) -> Iterator[tuple[str, KeyPath]]:
    """The optimizer that each leaf takes, if the tree holds SOAP's state."""
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, SoapState)):
        if isinstance(node, SoapState):
            yield from (
                ("soap" if x.by_name() else "adam", at) for at, x in sides_by_path(node).items()
            )
