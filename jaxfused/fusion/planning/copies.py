"""Lets kernels write the outputs that XLA would have to copy, each in a launch of its own."""

import collections
from collections.abc import Mapping

import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxfused.fusion.planning.graph import Builder, Graph, Kind, Value
from jaxfused.pallas.multi_tensor import ops

_FEWEST_REPEATS = 16  # Fewer copies of a scalar are not worth a kernel's time to compile.


def _copy_output(graph: Graph, position: int, sharding: NamedSharding | None) -> Value:
    builder = Builder({})
    copy = graph.outputs[position] = builder.call(jnp.copy, graph.outputs[position])
    copy.sharding, copy.is_array = sharding, True
    graph.nodes += builder.nodes
    for node in builder.nodes:
        node.kind = Kind.MAP
    return copy


def of_arrays(graph: Graph, aliases: Mapping[int, int]) -> None:
    """If an output is a copy of a value that a kernel holds, stores it from that kernel.

    Adan's last gradient is such an output.
    """
    loaded = {v for node in graph.nodes if node.kind is Kind.MAP for v in node.inputs}
    placed: set[Value] = set()
    for position, alias in sorted(aliases.items()):
        value = graph.outputs[position]
        moves = value.node is None and value in loaded and value is not graph.inputs[alias]
        if value.is_array and (moves or (value.is_mapped and value in placed)):
            copy = _copy_output(graph, position, value.sharding)
            if value in graph.uniform:
                graph.uniform.add(copy)
        placed.add(value)


def of_scalars(graph: Graph, mesh: AbstractMesh | None) -> None:
    """Stores a scalar that many outputs repeat from one launch.

    For each leaf, optax's Adafactor returns one or two zeros in place of statistics that it lacks.
    """
    if mesh is not None and mesh.empty:
        return
    replicated = None if mesh is None else NamedSharding(mesh, PartitionSpec())
    repeats = collections.Counter(v for v in graph.outputs if v.size == 1)
    for position, value in enumerate(graph.outputs):
        if repeats[value] >= _FEWEST_REPEATS and value.dtype in ops.STORABLE:
            _copy_output(graph, position, replicated)
