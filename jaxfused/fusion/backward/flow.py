"""Sorts what follows a backward `scan` into work on each layer and work on whole arrays.

Work that needs a sum over all layers must wait for a further pass of the loop. The last pass writes
the new stacks, so that every pass reads the old ones.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence, Set

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.backward import layers, program
from jaxfused.fusion.backward.layers import Split
from jaxfused.fusion.finding import roles
from jaxfused.fusion.finding.roles import size
from jaxfused.fusion.planning.conditionals import TABLE_SIZE
from jaxfused.internals import editing, jaxprs

Part = tuple[Atom, int | None]  # A layer of an array along an axis or, with None, all of it.
Step = tuple[Equation, Split]

_AT_THE_END, _NEVER = 2.0**30, math.inf  # As numbers of passes.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How one layer's parts are made."""

    steps: list[Step]
    gradients: list[Part]
    operands: list[Part]  # Of arrays that are there before the pass.


class Flow:
    """Of one `scan`, which makes these stacks of gradients."""

    def __init__(self, jaxpr: Jaxpr, scan: Equation, gradients: Sequence[Atom]) -> None:
        self.scan, self.layers = scan, scan.params["length"]
        self.axis: dict[Atom, int] = dict.fromkeys(gradients, 0)  # Of all that is made by layer.
        self.collected: dict[Part, float] = {}  # Small results and shares of sums, with their pass.
        self.whole: list[Equation] = []  # In the jaxpr's order. Some may be dead.
        self.ready: dict[Atom, float] = collections.defaultdict(int)  # After how many passes.
        self.used = {v for eqn in jaxpr.eqns for v in editing.variables(eqn.invars)}
        self._jaxpr, self._outputs = jaxpr, set(editing.variables(jaxpr.outvars))
        self._small = max(TABLE_SIZE, max(map(size, gradients)) // self.layers)
        self.maker = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
        self._splits: dict[int, Split] = {}
        self._turn: dict[Atom, float] = dict.fromkeys(gradients, 0)  # The first pass that has it.
        self._waits: dict[int, float] = {}
        self._last_effect = 0.0
        for eqn in jaxpr.eqns:
            self._read(eqn)
        results = [v for v in dict.fromkeys(editing.variables(jaxpr.outvars)) if v in self.axis]
        self.stored = self._overwritten(results)  # Each new stack, with the input that it replaces.
        for v in results:
            if v not in self.stored:
                self._keep_result(v)
        turns = [*self.collected.values(), *map(self._turn.__getitem__, self.stored)]
        self.passes = 1 + int(max(turns, default=0))

    def is_small(self, atom: Atom) -> bool:
        """It may be kept, since it is no larger than one layer's gradient."""
        return size(atom) <= self._small

    def waits(self, eqn: Equation) -> int:
        """For how many passes a whole equation waits."""
        return int(min(self._waits[id(eqn)], self.passes))

    def _read(self, eqn: Equation) -> None:
        if eqn is self.scan:
            self.ready.update(dict.fromkeys(eqn.outvars, 1))
            self.ready.update((v, _NEVER) for v in self.axis if not self.is_small(v))
            self._last_effect = int(jaxprs.has_effects(eqn))
            return
        operands = editing.variables(eqn.invars)
        turn = max((self._turn.get(v, self.ready[v]) for v in operands), default=0)
        split = self._split_of(eqn) if turn < _AT_THE_END else None
        waits = max((self.ready[v] for v in operands), default=0)
        if split is None:
            if waits == _NEVER:
                raise program.refusal(
                    f"`{eqn.primitive.name}` needs all layers at once, of a stack of shape "
                    f"{next(v for v in operands if self.ready[v] == _NEVER).aval.shape}."
                )
            if jaxprs.has_effects(eqn):
                waits = self._last_effect = max(waits, self._last_effect)
            self._need_whole(operands)
            self.ready.update(dict.fromkeys(eqn.outvars, waits))
        else:
            self._read_split(eqn, split, turn, waits)
        if split is None or not (split.is_fold or any(map(self._is_from_loop, eqn.outvars))):
            self._waits[id(eqn)] = waits
            self.whole += [eqn] if waits < _NEVER else []

    def _is_from_loop(self, atom: Atom) -> bool:
        """Whether the loop gives the whole of a layered array. Others are made from such ones."""
        return atom in self.axis and (self.is_small(atom) or atom in self._outputs)

    def _read_split(self, eqn: Equation, split: Split, turn: float, waits: float) -> None:
        self._splits[id(eqn)] = split
        for v, axis in zip(eqn.outvars, split.results, strict=True):
            if split.is_fold:
                self.collected[v, None], self.ready[v] = turn, turn + 1
            elif axis is not None:
                self.axis[v], self._turn[v] = axis, turn
                late = _AT_THE_END if v in self._outputs else waits
                self.ready[v] = turn + 1 if self.is_small(v) else late

    def _split_of(self, eqn: Equation) -> Split | None:
        """The shares of a fold are kept for all layers, so they must be small."""
        split = layers.split_along(eqn, self.axis, self.layers)
        most = max(TABLE_SIZE, self._small // self.layers)
        return None if split and split.is_fold and size(eqn.outvars[0]) > most else split

    def _need_whole(self, atoms: Iterable[Atom]) -> None:
        todo = [v for v in atoms if v in self.axis]
        seen = set(todo)
        while todo:
            if self.is_small(v := todo.pop()):
                self.collected[v, self.axis[v]] = self._turn[v]
            elif v not in self._outputs:
                fresh = [x for x in editing.variables(self.maker[v].invars) if x not in seen]
                seen.update(fresh)
                todo += (x for x in fresh if x in self.axis)

    def _keep_result(self, result: Atom) -> None:
        if not self.is_small(result):
            raise program.refusal(
                f"`{self.maker[result].primitive.name}` makes a stack of shape "
                f"{result.aval.shape} that is returned, and replaces no {result.aval.dtype} "
                "argument. Return norms of gradients and updates, not the arrays. Update the "
                "parameters in the function that takes the gradients, and keep the state's dtypes."
            )
        self._need_whole([result])

    def _way_back(self, value: Atom, axis: int | None) -> Split | None:
        """How a part is made in the loop, if it is. The old state's decay is made there too."""
        if (eqn := self.maker.get(value)) is None or axis is None:
            return None
        if value in self.axis:
            return self._splits.get(id(eqn))
        if not self.axis.keys().isdisjoint(editing.variables(eqn.invars)):
            return None
        position = eqn.outvars.index(value)
        return next(
            (x for x in layers.splits(eqn, self.layers) if x.results[position] == axis), None
        )

    def recipe(self, parts: Sequence[Part]) -> Recipe:
        """With None for its axis, a part here is a layer's share of a fold."""
        steps: dict[tuple[int, Split], Equation] = {}
        leaves, seen, todo = list[Part](), set[Part](), list[Part]()

        def add(eqn: Equation, split: Split) -> None:
            steps[id(eqn), split] = eqn
            pairs = zip(eqn.invars, split.operands, strict=True)
            todo.extend((v, axis) for v, axis in pairs if editing.is_variable(v))

        for value, axis in parts:
            if axis is None:
                add(self.maker[value], self._splits[id(self.maker[value])])
            else:
                todo.append((value, axis))
        while todo:
            if (part := todo.pop()) not in seen:
                seen.add(part)
                if split := self._way_back(*part):
                    add(self.maker[part[0]], split)
                else:
                    leaves.append(part)
        numbers = {id(eqn): i for i, eqn in enumerate(self._jaxpr.eqns)}
        order = sorted(steps, key=lambda key: numbers[key[0]])
        operands = [part for part in leaves if part[0] not in self.axis]
        self._check_operands(operands)
        gradients = [part for part in leaves if part[0] in self.axis]
        return Recipe([(steps[key], key[1]) for key in order], gradients, operands)

    def _check_operands(self, operands: Iterable[Part]) -> None:
        for value, axis in operands:
            if axis is not None and value in self.maker and not self.is_small(value):
                raise program.refusal(
                    f"the update reads a stack of shape {value.aval.shape} that "
                    f"`{self.maker[value].primitive.name}` makes for all layers at once. That may "
                    "be noise, or the gradient of another microbatch or of another scan."
                )

    def _distances(self, result: Atom) -> dict[Atom, int]:
        """In operations, to each array that the optimizer makes a result from."""
        found, todo = {result: 0}, collections.deque([result])
        while todo:
            eqn = self.maker.get(value := todo.popleft())
            for v in editing.variables(eqn.invars) if eqn and not roles.is_model(eqn) else ():
                if v not in found and size(v) >= size(result):
                    found[v] = found[value] + 1
                    todo.append(v)
        return found

    def _former_values(self, results: Sequence[Atom], inputs: Set[Atom]) -> set[Atom]:
        """Weights, and for any other result its nearest input. So not one that is only read."""
        weights = program.ancestors(self._jaxpr.eqns, self.scan.invars)
        pairs = [(n, x, v) for x in results for v, n in self._distances(x).items() if v in inputs]
        former: dict[Atom, Atom] = {}
        for _, result, v in sorted(pairs, key=lambda x: (x[2] not in weights, x[0])):
            if v not in former.values():
                former.setdefault(result, v)
        return set(former.values())

    def _overwritten(self, results: Sequence[Atom]) -> dict[Atom, Atom]:
        """Any input of its type would do, but JAX pairs donated arguments and results in order."""
        read = {v for v, _ in self.recipe([(v, self.axis[v]) for v in results]).operands}
        renewed = set(self._jaxpr.invars) & read  # And then all that is made from those.
        for eqn in self._jaxpr.eqns:
            for v in eqn.outvars if not roles.is_model(eqn) else ():
                if any(x in renewed and size(x) == size(v) for x in editing.variables(eqn.invars)):
                    renewed.add(v)
        by_type = collections.defaultdict(list)
        for v in results:
            by_type[v.aval.update(weak_type=False)].append(v)
        pairs: dict[Atom, Atom] = {}
        for aval, own in by_type.items():
            inputs = (v for v in self._jaxpr.invars if v not in self._outputs and size(v))
            free = [v for v in inputs if v.aval.update(weak_type=False) == aval]
            # A bare gradient may only take the place of an array that nothing reads.
            may_take_any = renewed.issuperset(own)
            fit = [v for v in free if v in read or v not in self.used or may_take_any]
            former = self._former_values(own, set(fit)) if len(fit) > len(own) else set()
            chosen = set(sorted(fit, key=lambda v: (v not in read, v not in former))[: len(own)])
            pairs.update(zip(own, (v for v in free if v in chosen), strict=False))
        return pairs
