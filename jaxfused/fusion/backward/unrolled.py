"""Repeats the backward pass of unrolled layers whose updates wait for a sum over all gradients.

The first pass then feeds only the sum, and takes each gradient's share of it before it goes on. In
the second, launches are cut as gradients arrive. So in both passes each gradient is freed at once.
"""

from collections.abc import Sequence

import jax.numpy as jnp

from jaxfused._types import Atom, Equation, Jaxpr, Operand, PyTree
from jaxfused.fusion.backward import leftovers, program
from jaxfused.fusion.finding import roles
from jaxfused.internals import editing, jaxprs


class _Gradients:
    """Follows the gradients from the backward pass through the optimizer."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.leaf: dict[Atom, Atom] = {}  # The one gradient that a value is made from.
        self.gate: dict[Atom, Atom] = {}  # Or a small value from several, for which it waits.
        for eqn in jaxpr.eqns:
            if roles.is_backward(eqn):
                self.leaf.update((v, v) for v in eqn.outvars)
            elif not roles.is_model(eqn):
                self._read(eqn)

    def _read(self, eqn: Equation) -> None:
        operands = editing.variables(eqn.invars)
        if gates := [self.gate[v] for v in operands if v in self.gate]:
            self.gate.update((v, gates[0] if program.is_large(v) else v) for v in eqn.outvars)
            return
        leaves = {self.leaf[v] for v in operands if v in self.leaf}
        if len(leaves) == 1:
            self.leaf.update(dict.fromkeys(eqn.outvars, *leaves))
        elif leaves and sum(v in self.leaf and program.is_large(v) for v in operands) > 1:
            raise program.refusal(
                f"`{eqn.primitive.name}` needs several gradients at once, such as those of "
                "microbatches or of all leaves."
            )
        elif leaves:
            self.gate.update((v, v) for v in eqn.outvars)

    def held_for(self, eqn: Equation) -> list[Atom]:
        """The large operands that would have to be kept until a sum is known."""
        operands = editing.variables(eqn.invars)
        waits = not roles.is_model(eqn) and any(v in self.gate for v in operands)
        return [v for v in operands if waits and v in self.leaf and program.is_large(v)]

    def sums_of(self, eqn: Equation) -> list[Atom]:
        """The small results that it makes of one large gradient."""
        if roles.is_model(eqn) or not any(map(program.is_large, eqn.invars)):
            return []
        return [v for v in eqn.outvars if v in self.leaf and not program.is_large(v)]


def _is_backward_product(eqn: Equation) -> bool:
    return eqn.primitive.name == "dot_general" and roles.is_backward(eqn)


def _after_last_reads(closed: Jaxpr) -> Jaxpr:
    """Lets a weight's gradient wait for the next product, which is the last to read that weight.

    Otherwise an update could come before that product, so XLA would copy the weight.
    """
    jaxpr, gradients = closed.jaxpr, set(leftovers.gradients(closed.jaxpr))

    def step(*args: Operand) -> list[Operand]:
        values, just_made = program.Values.of(closed, args), list[Atom]()
        for eqn in jaxpr.eqns:
            values.run(eqn)
            if just_made and _is_backward_product(eqn):
                made, product = values.read(just_made), values.read(eqn.outvars)
                with editing.named_as(eqn):
                    for _ in range(2):  # XLA drops what only one barrier uses.
                        made = program.barrier((made, product))[0]
                values.update(zip(just_made, made, strict=True))
            just_made = [v for v in eqn.outvars if v in gradients and v.aval.ndim > 1]
        return values.read(jaxpr.outvars)

    return program.traced(step, closed)


def _with_early_sums(jaxpr: Jaxpr, gradients: _Gradients) -> list[Equation]:
    """The equations. Those of the optimizer that wait for no sum follow their last operand."""
    place: dict[Atom, int] = {}
    places = []
    for i, eqn in enumerate(jaxpr.eqns):
        is_free = not roles.is_model(eqn) and not jaxprs.has_effects(eqn)
        if is_free and gradients.gate.keys().isdisjoint(eqn.outvars):
            i = max((place.get(v, 0) for v in editing.variables(eqn.invars)), default=0)
        place.update(dict.fromkeys(eqn.outvars, i))
        places.append(i)
    return [jaxpr.eqns[i] for i in sorted(range(len(places)), key=places.__getitem__)]


def _to_repeat(
    eqns: Sequence[Equation], wanted: Sequence[Atom], again: program.Values
) -> list[Equation]:
    found, needed = list[Equation](), set(wanted) - again.keys()
    for eqn in reversed(eqns) if needed else ():
        if not needed.isdisjoint(eqn.outvars):
            if jaxprs.has_effects(eqn):
                raise program.refusal(program.EFFECT_TWICE)
            found.append(eqn)
            own = (v for v in editing.variables(eqn.invars) if v not in again)
            needed.update(v for v in own if roles.is_backward(eqn) or program.is_large(v))
    return found[::-1]


def _cheap_activations(eqns: Sequence[Equation]) -> dict[Atom, Equation]:
    """Elementwise products, such as a gated unit's, whose factors the backward pass keeps too."""
    kept = {v for eqn in filter(roles.is_backward, eqns) for v in editing.variables(eqn.invars)}
    forward = (x for x in eqns if roles.is_model(x) and not roles.is_backward(x))
    return {
        eqn.outvars[0]: eqn
        for eqn in forward
        if eqn.primitive.name == "mul" and kept.issuperset(editing.variables(eqn.invars))
    }


def _made_again(eqn: Equation, operands: Sequence[Operand], after: PyTree) -> Operand:
    """A factor of one, which XLA cannot see, keeps it from reusing the forward pass's result."""
    with editing.named_as(eqn):
        one, _ = program.barrier((jnp.ones((), eqn.invars[0].aval.dtype), after))
        return jaxprs.bind(eqn, [operands[0] * one, operands[1]])[0]


def with_second_pass(closed: Jaxpr) -> Jaxpr | None:
    """None if nothing waits."""
    if not any(map(_Gradients(closed.jaxpr).held_for, closed.jaxpr.eqns)):
        return None
    closed = _after_last_reads(closed)
    jaxpr, gradients = closed.jaxpr, _Gradients(closed.jaxpr)
    cheap = _cheap_activations(jaxpr.eqns)
    repeatable = [x for x in jaxpr.eqns if not gradients.leaf.keys().isdisjoint(x.outvars)]

    def step(*args: Operand) -> list[Operand]:
        values, again = program.Values.of(closed, args), program.Values()

        def operands_of(eqn: Equation) -> list[Operand]:
            pairs = zip(eqn.invars, values.read(eqn.invars), strict=True)
            return [again.get(v, x) if editing.is_variable(v) else x for v, x in pairs]

        def repeat(eqn: Equation, gate: Operand) -> None:
            read = editing.variables(eqn.invars)
            if (cotangents := [again[v] for v in read if v in again]) and _is_backward_product(eqn):
                # The first pass can then free these, before it makes an embedding's gradient.
                for v in (v for v in read if v in cheap and v not in again):
                    again[v] = _made_again(cheap[v], operands_of(cheap[v]), cotangents)
            operands, starts_the_pass = operands_of(eqn), not cotangents
            with editing.named_as(eqn):
                if starts_the_pass and not roles.is_zeros(eqn):  # Or XLA merges the passes.
                    operands, _ = program.barrier((operands, gate))
                again.update(zip(eqn.outvars, jaxprs.bind(eqn, operands), strict=True))

        sums: list[Atom] = []
        for eqn in _with_early_sums(jaxpr, gradients):
            # This pass frees no activation, so XLA would put the sums off and keep their operands.
            if sums and _is_backward_product(eqn):
                cotangents = (v for v in editing.variables(eqn.invars) if v in gradients.leaf)
                tied, sums = [*sums, *cotangents], []
                with editing.named_as(eqn):
                    values.update(zip(tied, program.barrier(values.read(tied)), strict=True))
            sums += gradients.sums_of(eqn)
            if held := gradients.held_for(eqn):
                waiting = next(v for v in editing.variables(eqn.invars) if v in gradients.gate)
                for earlier in _to_repeat(repeatable, held, again):
                    repeat(earlier, values[gradients.gate[waiting]])
                values.run(eqn, lambda eqn, _: jaxprs.bind(eqn, operands_of(eqn)))
            else:
                values.run(eqn)
        return values.read(jaxpr.outvars)

    return program.traced(step, closed)
