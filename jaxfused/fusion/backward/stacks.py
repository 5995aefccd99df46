"""Finds the gradients of stacked weights that the backward pass of a `scan` makes."""

from collections.abc import Iterator

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.backward import program
from jaxfused.fusion.primitive import layer_routes
from jaxfused.internals import editing, jaxprs

# The gradient of a scan's activations passes one of these on its way to any weight's.
_MAKE_OTHER_GRADIENTS = ("conv_general_dilated", "scatter-add", "reduce_sum", "scan", "while")


def _hands_on(eqn: Equation) -> bool:
    if eqn.primitive.name == "dot_general":  # With a batch of layers, it may be LoRA's merge.
        return bool(eqn.params["dimension_numbers"][1][0])
    return eqn.primitive.name not in _MAKE_OTHER_GRADIENTS


def _leave_the_model(jaxpr: Jaxpr, *, is_model: bool) -> set[Atom]:
    found = set(editing.variables(jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        in_model = is_model or program.is_model(eqn)
        if not in_model or (_hands_on(eqn) and not found.isdisjoint(eqn.outvars)):
            found.update(editing.variables(eqn.invars))
    return found


def _indexed_stacks(scan: Equation) -> Iterator[Atom]:
    """A loop that picks its layer by index carries the gradient of the whole stack."""
    writes = ("dynamic_update_slice", "scatter-add")
    inside = jaxprs.equations(jaxprs.bodies(scan)[0])
    written = {x.outvars[0].aval.shape for x in inside if x.primitive.name in writes}
    for v in program.scan_results(scan, scan.outvars).carry:
        if v.aval.shape in written and v.aval.shape[0] == scan.params["length"]:
            yield v


def _stacks_from(eqn: Equation) -> Iterator[Atom]:
    """Of an equation in a backward pass, with those that a loop inside it makes."""
    if eqn.primitive.name == "scan":
        if eqn.params["length"] > 1:
            yield from program.scan_results(eqn, eqn.outvars).stacks
        return
    for body in jaxprs.bodies(eqn):
        leaving = _leave_the_model(body, is_model=True)
        made = {v for x in body.eqns for v in _stacks_from(x) if v in leaving}
        sizes = {v.aval.size for v in made}
        pairs = zip(eqn.outvars, body.outvars, strict=True)
        yield from (outer for outer, inner in pairs if inner.aval.size in sizes)


def first(jaxpr: Jaxpr) -> tuple[Equation, list[Atom]] | None:
    """The first such `scan` that updates nothing yet, and those of its results."""
    leaving = _leave_the_model(jaxpr, is_model=False)
    for eqn in filter(program.is_backward, jaxpr.eqns):
        name, found = eqn.primitive.name, [v for v in _stacks_from(eqn) if v in leaving]
        if name != "scan":
            if any(map(program.is_large, found)):
                raise program.refusal(
                    f"the scan over layers is inside a `{name}` that is differentiated. Put that "
                    "around each layer, or around the whole step."
                )
        elif not any(layer_routes(*jaxprs.called(eqn))):
            if any(v in leaving and program.is_large(v) for v in _indexed_stacks(eqn)):
                raise program.refusal(
                    "a `scan` or `fori_loop` indexes the stack of weights. Scan over the stack."
                )
            if found:
                return eqn, found
    return None
