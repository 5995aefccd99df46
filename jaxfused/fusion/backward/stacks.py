"""Finds the gradients of stacked weights that the backward pass of a `scan` makes.

A scan over tokens or over chunks of the loss stacks gradients too. But those are of activations, so
the model goes on to mix them.
"""

import collections
from collections.abc import Mapping, Sequence, Set

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.backward import layers, program
from jaxfused.fusion.finding import roles
from jaxfused.fusion.primitive import updates_layers
from jaxfused.internals import editing, jaxprs


def _leaves_by_layer(
    stack: Atom, count: int, users: Mapping[Atom, Sequence[Equation]], outputs: Set[Atom]
) -> bool:
    """Whether a stack leaves the model, and all that the model does to it keeps layers apart."""
    axes, todo, leaves = {stack: 0}, [stack], False
    while todo:
        leaves |= (value := todo.pop()) in outputs
        for eqn in users[value]:
            if not roles.is_model(eqn):
                leaves = True
            elif (split := layers.split_along(eqn, axes, count)) is None or split.is_fold:
                return False
            else:
                made = zip(eqn.outvars, split.results, strict=True)
                fresh = {v: axis for v, axis in made if axis is not None and v not in axes}
                axes |= fresh
                todo += fresh
    return leaves


def is_rewritten(eqn: Equation) -> bool:
    return eqn.primitive.name == "scan" and updates_layers(*jaxprs.called(eqn))


def first(jaxpr: Jaxpr) -> tuple[Equation, list[Atom]] | None:
    """The first such `scan` that updates nothing yet, and those of its results."""
    users, outputs = collections.defaultdict(list), set(editing.variables(jaxpr.outvars))
    for eqn in jaxpr.eqns:
        for v in editing.variables(eqn.invars):
            users[v].append(eqn)
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "scan" and roles.is_backward(eqn) and not is_rewritten(eqn):
            count, made = eqn.params["length"], program.scan_results(eqn, eqn.outvars).stacks
            own = [v for v in made if count > 1 and _leaves_by_layer(v, count, users, outputs)]
            if own:
                return eqn, own
    return None
