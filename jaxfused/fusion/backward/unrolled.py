"""Repeats the backward pass of unrolled layers whose updates wait for a sum over all gradients.

The first pass then feeds only the sum. Launches are cut as gradients arrive, so in both passes each
gradient is freed at once.
"""

from collections.abc import Sequence

from jaxfused._types import Atom, Equation, Jaxpr, Operand
from jaxfused.fusion.backward import program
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


def with_second_pass(closed: Jaxpr) -> Jaxpr | None:
    """None if nothing waits."""
    jaxpr, gradients = closed.jaxpr, _Gradients(closed.jaxpr)
    if not any(map(gradients.held_for, jaxpr.eqns)):
        return None
    repeatable = [x for x in jaxpr.eqns if not gradients.leaf.keys().isdisjoint(x.outvars)]

    def step(*args: Operand) -> list[Operand]:
        values, again = program.Values.of(closed, args), program.Values()

        def operands_of(eqn: Equation) -> list[Operand]:
            pairs = zip(eqn.invars, values.read(eqn.invars), strict=True)
            return [again.get(v, x) if editing.is_variable(v) else x for v, x in pairs]

        def repeat(eqn: Equation, gate: Operand) -> None:
            operands = operands_of(eqn)
            starts_the_pass = again.keys().isdisjoint(editing.variables(eqn.invars))
            with editing.named_as(eqn):
                if starts_the_pass and not roles.is_zeros(eqn):  # Or XLA merges the passes.
                    operands, _ = program.barrier((operands, gate))
                again.update(zip(eqn.outvars, jaxprs.bind(eqn, operands), strict=True))

        for eqn in jaxpr.eqns:
            if held := gradients.held_for(eqn):
                waiting = next(v for v in editing.variables(eqn.invars) if v in gradients.gate)
                for earlier in _to_repeat(repeatable, held, again):
                    repeat(earlier, values[gradients.gate[waiting]])
                values.run(eqn, lambda eqn, _: jaxprs.bind(eqn, operands_of(eqn)))
            else:
                values.run(eqn)
        return values.read(jaxpr.outvars)

    return program.traced(step, closed)
