"""Lets a launch walk a convolution's leaves in the order in which cuDNN writes their gradients.

A launch needs all arrays of a leaf in one order, so by default XLA transposes each such gradient.
In a loop it is cheaper to ask for cuDNN's order: XLA then keeps the parameters and the state that
way, and transposes them only before and after the loop. Any order gives the right values.
"""

from collections.abc import Mapping
from typing import Any

from jaxfused.fusion.graph import Graph
from jaxfused.fusion.regions import Regions
from jaxfused.pallas import ops

Order = tuple[int, ...]  # An array's axes, from the slowest to the fastest.

# Turning float32 parameters and moments in and out moves the bytes of 8 to 12 steps' gradients.
FEWEST_STEPS = 16


def of_result(eqn: Any) -> Order | None:
    """How cuDNN writes a convolution's result, if that is the gradient of 16-bit weights."""
    if eqn.primitive.name != "conv_general_dilated" or eqn.outvars[0].aval.dtype.itemsize != 2:
        return None
    (_, summed, *_), _, (inputs, outputs, *window) = eqn.params["dimension_numbers"]
    return (outputs, *window, inputs) if summed == 0 else None  # Only these sum over the batch.


def assign(graph: Graph, orders: Mapping[int, Order]) -> None:
    """Gives the order of each of these inputs to all arrays of its leaf, unless XLA needs one."""
    if any(node.name in ops.BY_PLACE for node in graph.nodes):
        return  # Groups and positions are defined in the stored order.
    regions = Regions()
    for node in graph.nodes:
        for value in node.arrays:
            if value not in graph.uniform:
                regions.join(node, value)
    chosen = {regions.of(graph.inputs[i]): order for i, order in orders.items()}
    for node in graph.nodes:
        if node.on_xla:
            chosen.pop(regions.of(node), None)
    for node in graph.nodes:
        for value in node.arrays:
            value.order = chosen.get(regions.of(value))
