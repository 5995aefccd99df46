"""One jaxpr of a train step: the function's own, or that of a call, loop or branch in it."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from jaxfused._types import Atom, Equation
from jaxfused.fusion.finding import roles
from jaxfused.fusion.finding.roles import NO_TRAIT, Trait, size
from jaxfused.internals import editing


class Step:
    """An equation, with what `roles` says of it."""

    __slots__ = ("content", "eqn", "role")

    def __init__(self, eqn: Equation) -> None:
        self.eqn, self.content = eqn, roles.content(eqn)
        self.role = roles.role(eqn, self.content)

    @property
    def operands(self) -> list[Atom]:
        return editing.variables(self.eqn.invars)

    @property
    def results(self) -> list[Atom]:
        return self.eqn.outvars

    @property
    def arrays(self) -> list[Atom]:
        return [v for v in (*self.operands, *self.results) if size(v) > 1]


class Scope:
    def __init__(
        self, steps: list[Step], outvars: Sequence[Atom], traits: Mapping[Atom, Trait]
    ) -> None:
        self.steps, self.outvars, self.traits = steps, outvars, traits
        self.outputs = set(editing.variables(outvars))
        self.maker = {v: step for step in steps for v in step.results}
        self.users: dict[Atom, list[Step]] = collections.defaultdict(list)
        for step in steps:
            for v in step.operands:
                self.users[v].append(step)

    def trait(self, atom: Atom) -> Trait:
        return self.traits.get(atom, NO_TRAIT) if editing.is_variable(atom) else NO_TRAIT

    def follows_a_gradient(self, step: Step) -> bool:
        return any(Trait.GRADIENT in self.trait(v) for v in step.results)

    def users_of(self, step: Step) -> Iterator[Step]:
        return (user for v in step.results for user in self.users[v])

    def makers_for(self, step: Step) -> Iterator[Step]:
        return (self.maker[v] for v in step.operands if v in self.maker)
