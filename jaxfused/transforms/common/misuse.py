"""The rules by which `fusion.watch` refuses a program that would train wrongly."""

import dataclasses
import enum
import heapq
import math
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from jaxfused.fusion.watch import Statement, Variable
from jaxfused.internals import jaxprs

# These hand on the numbers of their first input.
_PASS_THROUGH = {
    *("broadcast_in_dim", "convert_element_type", "copy", "device_put", "name", "pvary", "reshape"),
    *("reshard", "sharding_constraint", "squeeze", "stop_gradient", "transpose"),
    *("reduce_precision", "jaxfused_missed", "jaxfused_watched"),
}
# These hand on numbers of any input.
_CHOICES = {
    *("all_gather", "concatenate", "dynamic_update_slice", "pad", "scatter", "select_n", "slice"),
    *("split", "stack", "cond", "scan", "shard_map", "while"),
}


def _source(variable: Variable) -> Variable:
    while variable.made_by and variable.made_by.name in _PASS_THROUGH:
        variable = variable.made_by.inputs[0]
    return variable


def _size(variable: Variable) -> int:
    """With 1 for a symbolic dimension."""
    return math.prod(n for n in getattr(variable.aval, "shape", ()) if isinstance(n, int))


def _is_bool(variable: Variable) -> bool:
    return getattr(variable.aval, "dtype", None) == np.dtype(bool)


def _is_complement(variable: Variable) -> bool:
    """Whether a value is `1 - flag`."""
    made = _source(variable).made_by
    if not made or made.name != "sub":
        return False
    return np.array_equal(_source(made.inputs[0]).literal, 1) and _is_flag(made.inputs[1])


def _is_flag(variable: Variable) -> bool:
    """Whether a value is known to be 0 or 1."""
    source = _source(variable)
    if source.made_by and source.made_by.name == "select_n":
        return all(map(_is_flag, source.made_by.inputs[1:]))
    is_literal = any(np.array_equal(source.literal, x) for x in (0, 1))
    return is_literal or _is_bool(source) or _is_complement(source)


class _Use(enum.IntEnum):
    EXACT = 0
    SHIFTED = 1  # Something was added, which may have been the parameter.
    CHANGED = 2


def _use_after(statement: Statement, uses: Mapping[Variable, _Use]) -> _Use:
    name, use = statement.name, max(uses[x] for x in statement.inputs if x in uses)
    if name in _PASS_THROUGH | _CHOICES or (name == "mul" and any(map(_is_flag, statement.inputs))):
        return use
    return _Use.SHIFTED if name == "add" and use is _Use.EXACT else _Use.CHANGED


def _ends(update: Variable, param: Variable) -> set[_Use]:
    """What has become of an update where it is added to its parameter, or else where it ends.

    It is followed through elementwise work. After any other operation nothing is known of it.
    """
    uses, todo = dict[Variable, _Use](), list[tuple[int, Statement]]()
    applied, unknown = set[_Use](), set[_Use]()

    def reach(variable: Variable, use: _Use) -> None:
        if variable not in uses and _size(variable) >= _size(update) and not _is_bool(variable):
            uses[variable] = use
            for user in variable.users:
                heapq.heappush(todo, (user.number, user))

    reach(update, _Use.EXACT)
    while todo:
        _, statement = heapq.heappop(todo)
        if statement.name == "add" and _source(param) in map(_source, statement.inputs):
            applied.update(uses[x] for x in statement.inputs if x in uses)
        elif statement.name in _PASS_THROUGH | _CHOICES or statement.is_elementwise:
            for result in statement.outputs:
                reach(result, _use_after(statement, uses))
        elif any(_size(result) >= _size(update) for result in statement.outputs):
            unknown.update(uses[x] for x in statement.inputs if x in uses)
    if applied:
        return applied
    if _Use.EXACT in unknown:
        return {_Use.EXACT}  # That may be how it is applied, as by `param.at[rows].add(update)`.
    if any(use is _Use.SHIFTED and x.aval.dtype == param.aval.dtype for x, use in uses.items()):
        return {_Use.EXACT}  # It went into a parameter that the step had worked on.
    return {use for variable, use in uses.items() if variable.is_kept}


@dataclasses.dataclass(frozen=True)
class AppliedUnchanged:
    """For an update and its parameter. A changed copy beside the update, for a log, is fine."""

    wrapper: str
    path: str

    def __call__(self, mark: Statement) -> None:
        if (ends := _ends(mark.outputs[0], mark.inputs[1])) and _Use.EXACT not in ends:
            raise ValueError(
                f"The update of `params{self.path}` is changed after `{self.wrapper}`, by a later "
                "link of a chain or by hand, but it is already rounded for the parameter. Put the "
                f"whole chain inside: `{self.wrapper}(optax.chain(...))`. To freeze some elements, "
                "use `jnp.where(mask, update, 0)`."
            )


def _is_computed(variable: Variable) -> bool:
    return _source(variable).made_by is not None


def _history(variable: Variable) -> Iterator[Statement]:
    """The work that led to an array without changing its size, and to the flags that it used."""
    todo, seen = [variable], {variable}
    while todo:
        if made := todo.pop().made_by:
            yield made
            fresh = {x for x in made.inputs if _size(x) == _size(variable) or _is_bool(x)} - seen
            seen |= fresh
            todo += fresh


def _keeps_bad_gradients(total: Variable) -> bool:
    """Whether a sum is cleared by a product with zero, and nothing has checked its terms."""
    products = (user for user in total.users if user.name == "mul")
    if not any(_is_complement(factor) for product in products for factor in product.inputs):
        return False
    return not any(x.name in ("is_finite", "jaxfused_watched") for x in _history(total))


def not_accumulated(mark: Statement) -> None:
    """For a gradient that the guard judges."""
    if any(eqn.primitive.name == "cond" and _is_computed(x[0]) for eqn, x in mark.around):
        return  # As with `should_skip_update_fn`, which may keep bad gradients out of the sum.
    sums = (x.outputs[0] for x in _history(mark.inputs[0]) if x.name == "add")
    if any(map(_keeps_bad_gradients, sums)):
        raise ValueError(
            "`skip_nonfinite` gets a sum of gradients that a product with zero clears, as in "
            "`optax.MultiSteps`. A bad gradient would stay in it, and every later step be skipped. "
            "Put the guard outside: `skip_nonfinite(optax.MultiSteps(...))`."
        )


@dataclasses.dataclass(frozen=True)
class ReplicationIsKnown:
    """For a value whose sum over these axes trusts the types to say which leaves are replicated."""

    axes: tuple[Hashable, ...]

    def __call__(self, mark: Statement) -> None:
        maps = [jaxprs.manual_axes(x) for x, _ in mark.around if x.primitive.name == "shard_map"]
        if not maps or not maps[-1].are_checked:
            return
        for names, are_checked in maps:
            if not are_checked and (axes := [axis for axis in self.axes if axis in names]):
                raise ValueError(
                    f"`axis_name` holds {axes[0]!r}, of a `shard_map` with `check_vma=False`, but "
                    "one inside it has `check_vma=True`. Every leaf there passes for replicated, "
                    "so the norm would be wrong. Give both the same `check_vma`."
                )
