"""The rules by which `fusion.watch` refuses a program that would train wrongly."""

import dataclasses
import enum
import heapq
import math
from collections.abc import Hashable, Mapping

import numpy as np

from jaxfused.fusion.flow import Operation, Variable

# These hand on the numbers of their first input.
_RENAMES = {
    *("broadcast_in_dim", "convert_element_type", "copy", "device_put", "name", "pvary", "reshape"),
    *("reshard", "sharding_constraint", "squeeze", "stop_gradient", "transpose"),
    *("jaxfused_missed", "jaxfused_watched"),
}
# These hand on the numbers of any input.
_CHOICES = {"all_gather", "concatenate", "cond", "scan", "select_n", "shard_map", "stack", "while"}


def _source(variable: Variable) -> Variable:
    while variable.made_by and variable.made_by.name in _RENAMES:
        variable = variable.made_by.inputs[0]
    return variable


def _size(variable: Variable) -> int:
    """With 1 for a symbolic dimension."""
    return math.prod(n for n in getattr(variable.aval, "shape", ()) if isinstance(n, int))


def _is_flag(variable: Variable) -> bool:
    return getattr(_source(variable).aval, "dtype", None) == np.dtype(bool)


class _Use(enum.IntEnum):
    EXACT = 0
    SHIFTED = 1  # Something was added, which may have been the parameter.
    CHANGED = 2


def _use_after(operation: Operation, uses: Mapping[Variable, _Use]) -> _Use:
    name, use = operation.name, max(uses[x] for x in operation.inputs if x in uses)
    if name in _RENAMES | _CHOICES or (name == "mul" and any(map(_is_flag, operation.inputs))):
        return use
    return _Use.SHIFTED if name == "add" and use is _Use.EXACT else _Use.CHANGED


def _ends(update: Variable, param: Variable) -> tuple[set[_Use], set[_Use]]:
    """What has become of an update where it is added to its parameter, and where it is returned."""
    uses, applied, todo = dict[Variable, _Use](), set[_Use](), list[tuple[int, Operation]]()

    def reach(variable: Variable, use: _Use) -> None:
        if use is _Use.SHIFTED and variable.aval.dtype == param.aval.dtype:
            applied.add(_Use.EXACT)
        elif variable not in uses and _size(variable) >= _size(update) and not _is_flag(variable):
            uses[variable] = use
            for user in variable.users:
                heapq.heappush(todo, (user.number, user))

    reach(update, _Use.EXACT)
    while todo:
        _, operation = heapq.heappop(todo)
        if operation.name == "add" and _source(param) in map(_source, operation.inputs):
            applied.update(uses[x] for x in operation.inputs if x in uses)
        else:
            for result in operation.outputs:
                reach(result, _use_after(operation, uses))
    return applied, {use for variable, use in uses.items() if variable.is_kept}


@dataclasses.dataclass(frozen=True)
class AppliedAsItIs:
    """For an update and its parameter. A changed copy beside the update, for a log, is fine."""

    wrapper: str
    path: str

    def __call__(self, mark: Operation) -> None:
        applied, returned = _ends(mark.outputs[0], mark.inputs[1])
        if (ends := applied or returned) and _Use.EXACT not in ends:
            raise ValueError(
                f"The update of `params{self.path}` is changed after `{self.wrapper}`, by a later "
                "link of a chain or by hand, but it is already rounded for the parameter. Put the "
                f"whole chain inside: `{self.wrapper}(optax.chain(...))`."
            )


def _is_computed(variable: Variable) -> bool:
    return _source(variable).made_by is not None


def _is_cleared_by_a_product(total: Variable) -> bool:
    """Whether a value is multiplied by `1 - flag`."""
    factors = (
        _source(x).made_by for user in total.users if user.name == "mul" for x in user.inputs
    )
    return any(made and made.name == "sub" and _is_flag(made.inputs[1]) for made in factors)


def not_accumulated(mark: Operation) -> None:
    """For a gradient that the guard judges: it must not come from a sum that zero times clears."""
    if any(eqn.primitive.name == "cond" and _is_computed(x[0]) for eqn, x in mark.around):
        return  # As with `should_skip_update_fn`, which may keep bad gradients out of the sum.
    todo, seen = [mark.inputs[0]], set()
    while todo:
        variable = todo.pop()
        made = variable.made_by
        if variable in seen or not made or made.around != mark.around:
            continue
        seen.add(variable)
        if made.name == "add" and _is_cleared_by_a_product(variable):
            raise ValueError(
                "`skip_nonfinite` is inside `optax.MultiSteps`, whose sum keeps a bad gradient "
                "for good, so that every later step would be skipped. Put the guard outside: "
                "`skip_nonfinite(optax.MultiSteps(...))`."
            )
        todo += (x for x in made.inputs if _size(x) == _size(variable))


@dataclasses.dataclass(frozen=True)
class TypesAreTrue:
    """For a value whose sum over these axes trusts the types to say which leaves are replicated."""

    axes: tuple[Hashable, ...]

    def __call__(self, mark: Operation) -> None:
        maps = [eqn.params for eqn, _ in mark.around if eqn.primitive.name == "shard_map"]
        if not maps or not maps[-1]["check_vma"]:
            return
        for params in maps:
            axes = [axis for axis in self.axes if axis in params["newly_manual_axes"]]
            if axes and not params["check_vma"]:
                raise ValueError(
                    f"`axis_name` holds {axes[0]!r}, of a `shard_map` with `check_vma=False`, but "
                    "one inside it has `check_vma=True`. Every leaf there passes for replicated, "
                    "so the norm would be wrong. Give both the same `check_vma`."
                )
