"""Moves statistics between their own axes and the order in which a kernel has them.

A stack is the statistics of some leaves along a new first axis, without their axes of extent 1. A
kernel has `entries[segment, leaf, row or column]`. All of this works on one device's shards.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxfused.fusion.planning.views import Layout, Shape
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import Per


def squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def unsqueezed(x: jax.Array, shape: Shape) -> jax.Array:
    """No reshape, which on an Explicit mesh would have to be told the result's sharding."""
    return lax.expand_dims(x, [axis for axis, n in enumerate(shape) if n == 1])


def spec(layout: Layout) -> PartitionSpec:
    """Of a stack."""
    return PartitionSpec(None, *(axis.split or None for axis in layout if axis.varies))


def _kernel_order(layout: Layout) -> list[int]:
    """Of the leaves' axis, which is 0, and the layout's."""
    segments = [i for i, axis in enumerate(layout, 1) if axis.role is Per.SEGMENT]
    return [*segments, *(i for i in range(len(layout) + 1) if i not in segments)]


def entries(stack: jax.Array, layout: Layout) -> jax.Array:
    """A stack as `entries[segment]`."""
    stack = stack.reshape(len(stack), *(axis.extent if axis.varies else 1 for axis in layout))
    full = jnp.broadcast_to(stack, (len(stack), *(axis.extent for axis in layout)))
    segments = math.prod(axis.extent for axis in layout if axis.role is Per.SEGMENT)
    return full.transpose(_kernel_order(layout)).reshape(segments, -1)


def stack(totals: jax.Array, layout: Layout, fold: str) -> jax.Array:
    """From `totals[segment, leaf, row or column]`, with the axes folded that it does not keep."""
    shape, order = (totals.shape[1], *(axis.extent for axis in layout)), _kernel_order(layout)
    full = totals.reshape([shape[i] for i in order]).transpose(np.argsort(order))
    folded = [i for i, axis in enumerate(layout, 1) if not axis.varies]
    return ops.FOLDS[fold].along(full, folded).astype(totals.dtype) if folded else full
