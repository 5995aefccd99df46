"""Fits `each_matrix` to the launches around it."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxfused._types import Equation
from jaxfused.fusion.matrices import primitive, rounds
from jaxfused.fusion.matrices.primitive import Products, Work
from jaxfused.fusion.planning import cuts, shards
from jaxfused.fusion.planning.graph import MATRICES, Builder, Graph, Node, UnionFind, Value
from jaxfused.internals import types
from jaxfused.pallas.multi_tensor.tiling import BUFFER_ALIGNMENT_BYTES


@functools.cache
def _cast(dtype: np.dtype) -> Callable[[jax.Array], jax.Array]:
    return lambda x: x.astype(dtype)


def _changed(eqn: Equation, invars: Sequence[Any], **params: Any) -> Equation:
    params = eqn.params | params
    avals = primitive.result_types(*(var.aval for var in invars), **params)
    return eqn.replace(invars=list(invars), outvars=list(map(core.Var, avals)), params=params)


def uncast(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value]:
    """The rewrite that leaves the casts of the results to the kernels, which then read less."""
    works = eqn.params["works"]
    _, shared, leaves = primitive.unpack([var.aval for var in eqn.invars], works)
    narrow = tuple(
        dataclasses.replace(work, dtypes=primitive.result_dtypes(work, x, shared, Products.TF32))
        for work, x in zip(works, leaves, strict=True)
    )
    token, *results = builder.keep(_changed(eqn, eqn.invars, works=narrow), inputs)
    dtypes = (dtype for work in works for dtype in work.dtypes)
    return [token, *(builder.call(_cast(t), x) for t, x in zip(dtypes, results, strict=True))]


def is_aligned(value: Value) -> bool:
    """Whether a value is a result that starts a buffer, or lies in one after aligned matrices."""
    if value.node is None or value.node.name != MATRICES:
        return False
    works, outputs = value.node.eqn.params["works"], value.node.outputs
    for work, results in zip(works, primitive.results_by_leaf(outputs, works), strict=True):
        if value in results:
            size_bytes = value.size * value.dtype.itemsize // work.count(results[0].aval.shape)
            return size_bytes % BUFFER_ALIGNMENT_BYTES == 0
    return False


def may_share_a_buffer(value: Value) -> bool:
    """With other leaves' results. XLA would copy it out before a kernel could overwrite it."""
    node = value.node
    return node is not None and node.name == MATRICES and len(node.eqn.params["works"]) > 1


def _devices(eqn: Equation, placement: shards.Placement | None) -> int:
    """How many may share the work."""
    mesh = placement.mesh if placement else types.mesh_of(var.aval for var in eqn.invars)
    names = {*shards.open_axes(mesh), *(eqn.params["axis_names"] or ())}
    return math.prod(size for name, size in mesh.shape.items() if name in names)


def _groups(kinds: Sequence[list[int]], planned: Sequence[rounds.Kind], **options: Any) -> Any:
    """The leaves' numbers, in as many groups as leave each round whole."""
    together, keys = UnionFind(), {i: object() for numbers in kinds for i in numbers}
    for parts in rounds.plan(planned, **options):
        own = [kinds[x.kind][i] for x in parts for i in rounds.leaves_of(x, planned[x.kind])]
        for i in own:
            together.union(keys[i], keys[own[0]])
    groups = collections.defaultdict(list)
    for i in sorted(keys):
        groups[together.find(keys[i])].append(i)
    return groups.values()


def _rounds_apart(node: Node, cutter: cuts.Cutter, devices: int) -> Iterator[Node]:
    works: Sequence[Work] = node.eqn.params["works"]
    values, variables = (primitive.unpack(x, works) for x in (node.inputs, node.eqn.invars))
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for i, (work, arrays) in enumerate(zip(works, values.leaves, strict=True)):
        alike[work, *((v.aval.shape, v.dtype) for v in arrays)].append(i)
    planned, in_order = [], False
    for numbers in alike.values():
        work, arrays = works[numbers[0]], values.leaves[numbers[0]]
        stack = work.count(arrays[0].aval.shape)
        size_bytes = max(x.size * x.dtype.itemsize for x in arrays) // stack
        planned.append(rounds.Kind(len(numbers), stack, work.cost, size_bytes))
        in_order |= len({cutter.latest(values.leaves[i]) for i in numbers}) > 1
    token, results = values.token, primitive.results_by_leaf(node.outputs, works)
    for numbers in _groups(list(alike.values()), planned, devices=devices, in_order=in_order):
        invars, inputs = (
            [x.token, *x.shared, *itertools.chain(*(x.leaves[i] for i in numbers))]
            for x in (variables, values._replace(token=token))
        )
        eqn = _changed(node.eqn, invars, works=tuple(works[i] for i in numbers), in_order=in_order)
        token = Value(token.aval)
        outputs = [token, *itertools.chain(*(results[i] for i in numbers))]
        own = Node(eqn, inputs, outputs, node.call, node.members)
        for value in outputs:
            value.node = own
        yield own


def separate_rounds(
    graph: Graph, arrivals: Sequence[cuts.Arrival], placement: shards.Placement | None
) -> None:
    """Gives each round a node, so that launches can be cut where rounds begin and end."""
    if all(node.name != MATRICES for node in graph.nodes):
        return
    cutter, nodes = cuts.Cutter(graph, arrivals), list[Node]()
    for node in graph.nodes:
        is_ours = node.name == MATRICES
        nodes += _rounds_apart(node, cutter, _devices(node.eqn, placement)) if is_ours else [node]
    graph.nodes = nodes
