"""Plans the work on one layer of some stacks as if that layer were all there is.

The launches then find it by an offset. Only what XLA reads or writes is copied out or back.
"""

import collections
import dataclasses
from collections.abc import Sequence

from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.graph import Graph, Node, Value
from jaxfused.internals import jaxprs

_MOST_ELEMENTS = 2**31 - 1  # A kernel holds a layer's size in an int32.


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """An input of which the function reads or replaces one layer."""

    position: int  # Among the inputs, where `layer` stands for it.
    layer: Value
    number: Value
    read: Node | None
    write: Node | None
    result: int | None  # The position of the output that `write` gives.

    @property
    def has_offset(self) -> bool:
        """Whether the layer is one run of elements, on each device."""
        if self.read is None or self.layer.size > _MOST_ELEMENTS:
            return False
        # `vmap` turns the slice into a gather.
        cut, shape = jaxprs.bodies(self.read.eqn)[0].eqns[-1:], self.layer.aval.shape
        if [x.primitive.name for x in cut] != ["dynamic_slice"]:
            return False
        is_split = self.layer.sharding and shards.dimensions(self.layer.sharding, len(shape))[0]
        return shape[1:] == self.read.inputs[0].aval.shape[1:] and not is_split


def _stack(graph: Graph, position: int, readers: Sequence[Node]) -> Stack | None:
    whole, by_name = graph.inputs[position], {node.name: node for node in readers}
    read, write = by_name.get("layer"), by_name.get("with_layer")
    own = [node for node in (read, write) if node and node.inputs[0] is whole]
    if not own or len(own) != len(readers) or whole in graph.outputs:
        return None
    result = graph.outputs.index(write.outputs[0]) if write else None
    layer = read.outputs[0] if read else Value(own[0].inputs[2].aval)
    return Stack(position, layer, own[0].inputs[1], read, write, result)


def separate(graph: Graph) -> list[Stack]:
    """Puts its layer in the place of each stack, among the inputs and among the outputs."""
    readers = collections.defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    stacks = [x for i, v in enumerate(graph.inputs) if (x := _stack(graph, i, readers[v]))]
    for stack in stacks:
        graph.inputs[stack.position], stack.layer.node = stack.layer, None
        if stack.write and stack.result is not None:
            graph.outputs[stack.result] = stack.write.inputs[2]
    gone = {node for stack in stacks for node in (stack.read, stack.write)}
    graph.nodes = [node for node in graph.nodes if node not in gone]
    return stacks
