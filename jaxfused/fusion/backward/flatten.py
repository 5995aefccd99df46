"""Opens what hides a gradient's way to its parameter: calls, guards, and work on many leaves."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax import lax

from jaxfused import _intrinsics
from jaxfused._types import Atom, Equation, Jaxpr, Operand
from jaxfused.fusion import report
from jaxfused.fusion.backward import program
from jaxfused.fusion.finding import roles
from jaxfused.fusion.finding.roles import Content, size
from jaxfused.fusion.matrices import primitive as matrices
from jaxfused.fusion.planning import conditionals
from jaxfused.fusion.primitive import fused_p
from jaxfused.fusion.route import Implementation
from jaxfused.internals import editing, jaxprs

Rule = Callable[[Equation, list[Operand]], Sequence[Operand]]

_MOST_ROUNDS = 32  # Of a loop that is unrolled, such as the iteration of optax's Muon.


def _leaf_by_leaf(eqn: Equation, operands: list[Operand]) -> list[Operand]:
    works = eqn.params["works"]
    token, shared, leaves = matrices.unpack(operands, works)
    results = [token]
    for work, arrays in zip(works, leaves, strict=True):
        own = eqn.replace(params=eqn.params | {"works": (work,)})
        results += jaxprs.bind(own, [np.int32(0), *shared, *arrays])[1:]
    return results


def _handed_on(scan: Equation) -> Iterator[tuple[Atom, Atom]]:
    """Each stack that a scan returns as it got it, as NNX's does with the parameters."""
    (body,) = jaxprs.bodies(scan)
    given = dict(program.scan_operands(scan, [*zip(body.invars, scan.invars, strict=True)]).stacks)
    made = program.scan_results(scan, [*zip(scan.outvars, body.outvars, strict=True)]).stacks
    return ((new, given[v]) for new, v in made if editing.is_variable(v) and v in given)


class Flattener:
    """`nested` runs what stays closed and takes gradients, such as a loop of steps."""

    def __init__(self, nested: Rule) -> None:
        self.implementations: set[Implementation] = set()  # Of the fused functions that it opened.
        self._nested = nested
        self._gradient_sizes: set[int] = set()

    def __call__(self, jaxpr: Jaxpr, *args: Operand) -> list[Operand]:
        values, inner = program.Values.of(jaxpr, args), jaxprs.opened(jaxpr)
        for eqn in editing.live(inner.eqns, inner.outvars):
            values.run(eqn, self._rule(eqn))
            if eqn.primitive.name == "scan":
                values.update((new, *values.read([old])) for new, old in _handed_on(eqn))
            if roles.is_backward(eqn, in_context=True):
                self._gradient_sizes.update(map(size, filter(program.is_large, eqn.outvars)))
        return values.read(inner.outvars)

    def _rule(self, eqn: Equation) -> Rule:
        name = eqn.primitive.name
        if name == "jit" and _intrinsics.name_of(eqn) == name and not editing.places_arrays(eqn):
            return self._call
        if roles.is_model(eqn, in_context=True):
            return jaxprs.bind
        if name in jaxprs.CALLS and name not in ("jit", "custom_vmap_call"):
            return self._call
        if report.marks_an_effect(eqn):
            return lambda _, operands: operands
        if Content.BACKWARD_PASS in (held := roles.content(eqn)):
            return self._nested
        reads_a_leaf = not self._gradient_sizes.isdisjoint(map(size, eqn.invars))
        if held & roles.FIXED or not reads_a_leaf:
            return jaxprs.bind
        if name == "cond" and conditionals.may_run_all_branches(eqn):
            return self._selects
        if name == "scan" and self._is_an_iteration(eqn):
            return self._unrolled
        if name == "optimization_barrier":
            return lambda _, operands: list(map(lax.optimization_barrier, operands))
        return _leaf_by_leaf if eqn.primitive is matrices.matrices_p else jaxprs.bind

    def _call(self, eqn: Equation, operands: list[Operand]) -> list[Operand]:
        if eqn.primitive is fused_p:
            self.implementations.add(eqn.params["route"].implementation)
        return self(*jaxprs.called(eqn), *operands)

    def _selects(self, eqn: Equation, operands: list[Operand]) -> list[Operand]:
        index, *rest = operands

        def select(*cases: Operand) -> Operand:
            def choose(other: Operand, number: int) -> Operand:
                same = cases[number] is other
                return other if same else lax.select(index == number, cases[number], other)

            return functools.reduce(choose, range(1, len(cases)), cases[0])

        return list(map(select, *(self(branch, *rest) for branch in jaxprs.called(eqn))))

    def _is_an_iteration(self, scan: Equation) -> bool:
        """Unlike a model's layers, it carries a leaf."""
        carry = program.scan_operands(scan, scan.invars).carry
        is_short = scan.params["length"] <= _MOST_ROUNDS and len(carry) == len(scan.outvars)
        return is_short and not self._gradient_sizes.isdisjoint(map(size, carry))

    def _unrolled(self, scan: Equation, operands: list[Operand]) -> list[Operand]:
        consts, carry, stacks = program.scan_operands(scan, operands)
        for i in range(scan.params["length"])[:: -1 if scan.params["reverse"] else 1]:
            items = (lax.index_in_dim(x, i, keepdims=False) for x in stacks)
            carry = self(*jaxprs.called(scan), *consts, *carry, *items)
        return carry
