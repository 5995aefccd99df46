"""Refuses a step that would hold most of its gradients at once, even with its scans rewritten."""

import collections
from collections.abc import Iterable, Sequence

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.backward import program, stacks
from jaxfused.fusion.finding import roles
from jaxfused.fusion.finding.roles import size
from jaxfused.internals import editing, jaxprs

# The gradient of a stack that was indexed, or cut, comes from one of these.
_ASSEMBLING = ("pad", "concatenate", "stack", "dynamic_update_slice", "scatter-add")
_PRODUCTS = ("dot_general", "conv_general_dilated")


def gradients(jaxpr: Jaxpr) -> list[Atom]:
    """The large ones that leave the backward pass whole."""
    outside = (v for eqn in jaxpr.eqns if not roles.is_model(eqn) for v in eqn.invars)
    leaving = set(editing.variables([*outside, *jaxpr.outvars]))
    backward = (x for x in jaxpr.eqns if roles.is_backward(x) and not stacks.is_rewritten(x))
    return [v for eqn in backward for v in eqn.outvars if v in leaving and program.is_large(v)]


def beside_the_largest(arrays: Sequence[Atom]) -> int:
    """Their size without the largest matrix, such as an embedding, which no rewrite could split."""
    largest = max((size(v) for v in arrays if v.aval.ndim < 3), default=0)
    return sum(map(size, arrays)) - largest


def _is_a_stack_like(result: Atom, others: Iterable[Atom]) -> bool:
    shape = sorted(result.aval.shape)
    return len(shape) > 2 and any(sorted(v.aval.shape) == shape for v in others)


def _is_a_loop(eqn: Equation) -> bool:
    return eqn.primitive.name == "scan" and eqn.params["length"] > 1


def _made_at_once(jaxpr: Jaxpr) -> dict[Atom, str]:
    """What loops return and what is assembled from layers, each with the name of that operation."""
    found: dict[Atom, str] = {}
    for eqn in filter(roles.is_backward, jaxpr.eqns):
        name, bodies = eqn.primitive.name, jaxprs.bodies(eqn)
        given = [v for v in editing.variables(eqn.invars) if v in found]
        loops = (x for body in bodies for x in jaxprs.equations(body) if _is_a_loop(x))
        from_loops = [v for loop in loops for v in loop.outvars]
        for v in eqn.outvars:
            is_assembled = name in _ASSEMBLING and v.aval.ndim > 2
            if _is_a_loop(eqn) or is_assembled or _is_a_stack_like(v, from_loops):
                found[v] = name
            elif bodies or name in _PRODUCTS:  # These also make a weight's gradient from others.
                found.update((v, found[x]) for x in given if _is_a_stack_like(v, [x]))
            else:
                found.update((v, found[x]) for x in given if size(x) <= size(v))
    return found


def check(jaxpr: Jaxpr, whole: Sequence[Atom], moved: int) -> None:
    """`whole` has the jaxpr's `gradients`, and `moved` is the size of those updated in loops."""
    makers = _made_at_once(jaxpr)
    half = (moved + sum(map(size, whole))) / 2
    if beside_the_largest(kept := [v for v in whole if v in makers]) > half:
        raise program.refusal(
            f"`{makers[max(kept, key=size)]}` makes most gradients at once. Scan over the stacked "
            "weights as they are, and put no loop, `remat` or `shard_map` around that in the loss."
        )
    results, arguments = (
        collections.Counter(v.aval.shape for v in atoms if program.is_large(v))
        for atoms in (jaxpr.outvars, jaxpr.invars)
    )
    like_gradients = (results - arguments) & collections.Counter(v.aval.shape for v in whole)
    by_shape = {v.aval.shape: v for v in whole}
    if beside_the_largest([by_shape[shape] for shape in like_gradients.elements()]) > half:
        raise program.refusal("gradients or updates are returned. Return their norms.")
