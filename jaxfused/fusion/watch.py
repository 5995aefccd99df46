"""Refuses a program that does something with a value which is sure to go wrong.

A transformation cannot see what is done around it, such as a later link after `master_weights`. So
it marks a value with a rule. When the program is lowered, for whatever device, the rule reads its
dataflow graph, in which calls, loops and branches are opened. The mark compiles to nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfused._types import Atom, Aval, Equation, Jaxpr, MlirValue, Operand
from jaxfused.internals import jaxprs, lowering, surroundings
from jaxfused.pallas.multi_tensor import ops


@dataclasses.dataclass(eq=False, slots=True)
class Variable:
    aval: Aval
    made_by: "Statement | None" = None
    users: list["Statement"] = dataclasses.field(default_factory=list)  # Dead code is none.
    literal: Any = None
    is_kept: bool = False  # Whether the program, or a loop's body, returns it.


Around = tuple[tuple[Equation, list[Variable]], ...]


@dataclasses.dataclass(eq=False, slots=True)
class Statement:
    """An equation. One that runs a jaxpr stands for each of its results, with the body's as input.

    `around` holds the loops, branches and `shard_map`s that it is in, with their operands.
    """

    number: int
    eqn: Equation
    inputs: list[Variable]
    outputs: list[Variable]
    around: Around

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_elementwise(self) -> bool:
        return ops.of(self.eqn) is not None


def _walk(
    jaxpr: Jaxpr, args: Sequence[Variable], around: Around, found: list[Statement]
) -> list[Any]:
    env = dict(zip(reversed(jaxpr.invars), reversed(args), strict=False))

    def read(atom: Atom) -> Variable:
        if isinstance(atom, core.Literal):
            return Variable(atom.aval, literal=atom.val)
        return env.get(atom) or env.setdefault(atom, Variable(atom.aval))

    def add(eqn: Equation, inputs: Sequence[Variable], results: Sequence[Any]) -> None:
        found.append(statement := Statement(len(found), eqn, list(inputs), [], around))
        statement.outputs = [Variable(var.aval, statement) for var in results]
        env.update(zip(results, statement.outputs, strict=True))

    for eqn in jaxpr.eqns:
        name, inputs, inner = eqn.primitive.name, list(map(read, eqn.invars)), jaxprs.bodies(eqn)
        if name in jaxprs.CALLS:
            env.update(zip(eqn.outvars, _walk(inner[0], inputs, around, found), strict=True))
        elif name == "optimization_barrier":
            env.update(zip(eqn.outvars, inputs, strict=True))
        elif inner:
            results = [_walk(body, inputs, (*around, (eqn, inputs)), found) for body in inner]
            for var, *choices in zip(eqn.outvars, *results, strict=True):
                choices[0].is_kept |= name in ("scan", "while")
                add(eqn, choices, [var])
        else:
            add(eqn, inputs, eqn.outvars)
    return list(map(read, jaxpr.outvars))


def _statements(jaxpr: Jaxpr) -> list[Statement]:
    """Those that the results depend on, in order."""
    found: list[Statement] = []
    for result in _walk(jaxpr, (), (), found):
        result.is_kept = True
    live = []
    for statement in reversed(found):
        if any(x.is_kept or x.users for x in statement.outputs):
            live.append(statement)
            for variable in statement.inputs:
                variable.users.append(statement)
    return live[::-1]


# It gets its mark, which hands on its first input, and raises. Equal rules must compare equal.
Rule = Callable[[Statement], None]

watched_p = core.Primitive("jaxfused_watched")


def watched(value: Operand, *others: Operand, rule: Rule) -> Operand:
    """`value`, under a rule that may also look at the others."""
    return watched_p.bind(value, *others, rule=rule)


class _Checked(list):
    """Not empty once a module's rules have run."""


def check(ctx: mlir.LoweringRuleContext) -> None:
    """Runs the rules of all marks in the module."""
    if checked := lowering.per_module(ctx, _Checked):
        return
    checked.append(True)
    around = surroundings.read(ctx)
    for statement in _statements(around.levels[0].jaxpr) if around else ():
        if statement.eqn.primitive is watched_p:
            statement.eqn.params["rule"](statement)


def _lower(
    ctx: mlir.LoweringRuleContext, value: MlirValue, *_: MlirValue, rule: Rule
) -> list[MlirValue]:
    check(ctx)
    return [value]


def _jvp(primals: Sequence[Operand], tangents: Sequence[Operand], *, rule: Rule) -> tuple[Any, Any]:
    return watched(*primals, rule=rule), tangents[0]


def _transpose(cotangent: Operand, _: Operand, *others: Operand, rule: Rule) -> list[Operand]:
    return [cotangent, *(None for _ in others)]


def _batch(
    operands: Sequence[Operand], dims: Sequence[int | None], *, rule: Rule
) -> tuple[Any, Any]:
    return watched(*operands, rule=rule), dims[0]


ops.register(watched_p)
watched_p.def_impl(lambda value, *_, rule: value)
watched_p.def_abstract_eval(lambda value, *_, rule: value)
ad.primitive_jvps[watched_p] = _jvp
ad.primitive_transposes[watched_p] = _transpose
batching.primitive_batchers[watched_p] = _batch
mlir.register_lowering(watched_p, _lower, cacheable=False)
