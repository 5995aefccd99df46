"""Moves `params + updates` into the `cond` that makes the updates, as XLA does for optax.

If that `cond` has to stay one, as around Muon, its kernels can then write the parameters.
"""

from collections.abc import Container, Sequence

from jaxfused._types import Atom, Equation
from jaxfused.fusion.finding.roles import Role, size
from jaxfused.fusion.finding.scope import Step
from jaxfused.internals import editing, jaxprs


def can_follow(step: Step, result: Atom, ready: Container[Atom]) -> bool:
    """Whether a step is elementwise on a `cond`'s result, and on values that are there before."""
    if step.role is not Role.ONE_PASS or step.content or len(step.results) > 1:
        return False
    is_ready = all(v is result or v in ready for v in step.operands)
    return is_ready and size(step.results[0]) == size(result) > 1


def extended(cond: Equation, steps: Sequence[Step]) -> Equation:
    """The `cond` with these steps at the end of each branch."""
    made = dict.fromkeys([*cond.outvars, *(v for step in steps for v in step.results)])
    read = dict.fromkeys(v for step in steps for v in step.operands)
    results = [v for v in made if v not in read]
    given = {*made, *editing.variables(cond.invars[1:])}
    operands = [v for v in read if v not in given]
    branches = []
    for called in jaxprs.called(cond):
        branch, added = jaxprs.opened(called), editing.fresh(operands)
        invars = [*branch.invars, *added]
        pairs = zip([*cond.invars[1:], *operands], invars, strict=True)
        names = {v: x for v, x in pairs if editing.is_variable(v)}
        names.update(zip(cond.outvars, branch.outvars, strict=True))
        eqns = [*branch.eqns, *(editing.renamed(step.eqn, names) for step in steps)]
        outvars = [names[v] for v in results]
        branches.append(editing.replace(called, invars=invars, eqns=eqns, outvars=outvars))
    return editing.calling(cond, branches).replace([*cond.invars, *operands], results)
