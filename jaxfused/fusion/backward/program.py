"""What the rewrites ask of a step's equations, and how they run them again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.extend import core

from jaxfused._types import Atom, Equation, Jaxpr, Operand, PyTree
from jaxfused.fusion.finding.roles import size
from jaxfused.fusion.planning.conditionals import TABLE_SIZE
from jaxfused.internals import editing, jaxprs, types

T = TypeVar("T")

EFFECT_TWICE = (
    "a sum over all layers needs two backward passes, and a callback or a debug print in them "
    "would run twice."
)


def refusal(cause: str) -> ValueError:
    return ValueError(f"`in_backward=True` cannot free each layer's gradient, because {cause}")


def is_large(atom: Atom) -> bool:
    return size(atom) > TABLE_SIZE


def ancestors(eqns: Sequence[Equation], atoms: Iterable[Atom]) -> set[Atom]:
    """The variables among the atoms, and all that those are made from."""
    found = set(editing.variables(list(atoms)))
    for eqn in reversed(eqns):
        if not found.isdisjoint(eqn.outvars):
            found.update(editing.variables(eqn.invars))
    return found


class Parts(NamedTuple):
    consts: list[Any]
    carry: list[Any]
    stacks: list[Any]


def _ranks_kept(outside: Sequence[Atom], inside: Sequence[Atom]) -> int:
    """How `scan` records its carry differs among JAX versions, but only a stack loses an axis."""
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))


def scan_results(scan: Equation, results: Sequence[T]) -> Parts:
    carried = _ranks_kept(scan.outvars, jaxprs.bodies(scan)[0].outvars)
    return Parts([], list(results[:carried]), list(results[carried:]))


def scan_operands(scan: Equation, operands: Sequence[T]) -> Parts:
    end = _ranks_kept(scan.invars, jaxprs.bodies(scan)[0].invars)
    start = end - len(scan_results(scan, scan.outvars).carry)
    return Parts(list(operands[:start]), list(operands[start:end]), list(operands[end:]))


@jax.custom_jvp
def barrier(tree: PyTree) -> PyTree:
    """Every rewrite has one. It has opened calls with derivatives of their own, so it refuses."""
    # In a `shard_map`, JAX 0.10 makes all results vary if one operand does.
    results = lax.optimization_barrier(tree)
    return jax.tree.map(lambda new, old: types.placed_as(new, jax.typeof(old)), results, tree)


@barrier.defjvp
def _refuse_derivative(primals: PyTree, tangents: PyTree) -> Any:
    raise ValueError("A step with `in_backward=True` cannot be differentiated. Leave that out.")


class Values(dict[Atom, Operand]):
    """Of a jaxpr that is being traced anew."""

    @classmethod
    def of(cls, jaxpr: Jaxpr, args: Sequence[Operand]) -> "Values":
        inner, consts = jaxprs.opened(jaxpr), getattr(jaxpr, "consts", ())
        return cls(zip([*inner.constvars, *inner.invars], [*consts, *args], strict=True))

    def read(self, atoms: Iterable[Atom]) -> list[Operand]:
        return [x.val if isinstance(x, core.Literal) else self[x] for x in atoms]

    def run(self, eqn: Equation, how: Callable[..., Sequence[Operand]] = jaxprs.bind) -> None:
        """`how` gets the equation and its operands. What it traces takes the equation's names."""
        with editing.named_as(eqn):
            self.update(zip(eqn.outvars, how(eqn, self.read(eqn.invars)), strict=True))


def traced(fn: Callable[..., Sequence[Operand]], like: Jaxpr) -> Jaxpr:
    """A function of a jaxpr's inputs, as a closed jaxpr with no dead equation."""
    closed = jax.make_jaxpr(fn)(*(v.aval for v in jaxprs.opened(like).invars))
    return editing.replace(closed, eqns=editing.live(closed.jaxpr.eqns, closed.jaxpr.outvars))
