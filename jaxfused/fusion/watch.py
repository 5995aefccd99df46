"""Refuses a program that does something with a value which is sure to go wrong.

A transformation cannot see what is done around it. So it marks a value with a rule, and the rule
looks at the whole program when that is lowered, for whatever device. The mark compiles to nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfused.fusion import flow
from jaxfused.internals import lowering

# It gets its mark, which hands on its first input, and raises. Equal rules must compare equal.
Rule = Callable[[flow.Operation], None]

watched_p = core.Primitive("jaxfused_watched")


def watched(value: Any, *others: Any, rule: Rule) -> Any:
    """`value`, under a rule that may also look at the others."""
    return watched_p.bind(value, *others, rule=rule)


class _Checked(list):
    """Not empty once a module's rules have run."""


def check(ctx: mlir.LoweringRuleContext) -> None:
    """Runs the rules of all marks in the module."""
    if checked := lowering.per_module(ctx, _Checked):
        return
    checked.append(True)
    *_, (program, _) = lowering.enclosing()
    for operation in flow.operations(program):
        if operation.eqn.primitive is watched_p:
            operation.eqn.params["rule"](operation)


def _lower(ctx: mlir.LoweringRuleContext, value: Any, *_: Any, rule: Rule) -> Any:
    check(ctx)
    return [value]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, rule: Rule) -> tuple[Any, Any]:
    return watched(*primals, rule=rule), tangents[0]


def _transpose(cotangent: Any, _: Any, *others: Any, rule: Rule) -> list[Any]:
    return [cotangent, *(None for _ in others)]


def _batch(operands: Sequence[Any], dims: Sequence[int | None], *, rule: Rule) -> tuple[Any, Any]:
    return watched(*operands, rule=rule), dims[0]


watched_p.def_impl(lambda value, *_, rule: value)
watched_p.def_abstract_eval(lambda value, *_, rule: value)
ad.primitive_jvps[watched_p] = _jvp
ad.primitive_transposes[watched_p] = _transpose
batching.primitive_batchers[watched_p] = _batch
mlir.register_lowering(watched_p, _lower, cacheable=False)
