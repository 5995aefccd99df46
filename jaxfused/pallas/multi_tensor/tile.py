"""A program on one tile, wherever its elements lie, and what a block knows of its place."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused.pallas.multi_tensor import memory, ops, shortcuts
from jaxfused.pallas.multi_tensor.memory import Access, Address
from jaxfused.pallas.multi_tensor.program import Function, Grid, Operation, Program
from jaxfused.pallas.multi_tensor.tiling import Tiling


@dataclasses.dataclass(frozen=True)
class Block:
    """One block's work, in one segment of one leaf."""

    program: Program
    grid: Grid
    tiling: Tiling
    segment: jax.Array
    found: memory.Found
    # By number: a scalar's value or, if it varies within a segment, where this segment's start.
    scalars: Mapping[int, jax.Array | Address]
    partials: Sequence[Address]  # For each reduction, where this segment's partial results start.

    @property
    def items(self) -> list[tuple[np.dtype, int]]:
        """For `memory.advance`, of each of the leaf's buffers."""
        return [(self.program.dtype(r), self.program.span(r)) for r in self.program.buffers]

    def identities(self) -> list[jax.Array]:
        """A tile for each reduction."""
        scalars = (jnp.asarray(ops.identity(a).item(), a.dtype) for a in self.program.accumulators)
        return [memory.spread(x, self.tiling) for x in scalars]


class Window(NamedTuple):
    """Where the elements of a tile lie."""

    addresses: Sequence[Address]
    start: jax.Array  # The index in the leaf of the element at the addresses, modulo 2^32.
    offsets: jax.Array  # From there.
    # As `offsets`, but an element past the leaf's edge has that of one inside. With these for the
    # stores too, the loads' addresses would stay in registers: 128 of those for AdamW, not 78.
    readable: jax.Array
    inside: jax.Array | None  # None if all are.
    access: Access


def _load(block: Block, window: Window, register: int) -> jax.Array:
    address, dtype = window.addresses[register], block.program.arrays[register]
    if (span := block.program.span(register)) == 1:
        return memory.load(address, window.readable, dtype, window.access, block.tiling)
    index = _group_index(window.readable, span)
    return memory.load(address, index, dtype, Access.FIRST, block.tiling)


def _group_index(index: jax.Array, group: int) -> jax.Array:
    return lax.shift_right_logical(index, jnp.int32(group.bit_length() - 1))


def _store(block: Block, window: Window, buffer: int, value: jax.Array) -> None:
    address, (dtype, span) = window.addresses[buffer], block.items[buffer]
    assert value.dtype == dtype, "a store of the wrong width"
    index, wanted, access = window.offsets, window.inside, window.access
    if span > 1:
        is_first = index & jnp.int32(span - 1) == 0
        index, access = _group_index(index, span), Access.FIRST
        wanted = is_first if wanted is None else is_first & wanted
    memory.store(address, index, value, wanted, access, block.tiling)


def run(block: Block, window: Window, scalars: Sequence[jax.Array]) -> list[jax.Array]:
    """Loads, computes and stores a tile. Returns the terms of its reductions."""
    program, tiling = block.program, block.tiling
    spread = functools.partial(memory.spread, tiling=tiling)
    overrides: dict[Operation, Function] = {
        operation: functools.partial(memory.library_call, operation.library, tiling=tiling)
        for operation in ops.OPERATIONS.values()
        if operation.library
    }
    overrides[shortcuts.ASSEMBLY] = functools.partial(memory.assembly, tiling=tiling)
    overrides[ops.GROUP_MAX] = lambda x: memory.fold_neighbours(x, "max", program.group, tiling)
    overrides[ops.POSITION] = lambda *scalars: ops.position(
        (window.offsets + window.start).astype(jnp.uint32), *scalars
    )
    # Every load comes before any store, since a result may overwrite any operand.
    tiles = [_load(block, window, register) for register in range(len(program.arrays))]
    values, terms = ops.evaluate(program, tiles, list(map(spread, scalars)), overrides)
    fresh = itertools.count(len(program.arrays))
    for store, value in zip(program.stores, values, strict=True):
        _store(block, window, next(fresh) if store.overwrites is None else store.overwrites, value)
    if window.inside is None:
        return terms
    pairs = zip(terms, block.identities(), strict=True)
    return [lax.select(window.inside, spread(term), identity) for term, identity in pairs]


def store_total(block: Block, number: int, index: jax.Array, total: jax.Array) -> None:
    """Folds a tile into one partial result. All threads of the block must come here."""
    fold, dtype, _ = block.program.accumulators[number]
    # With x64 on, a sum of int32 comes back as int64.
    memory.store_scalar(block.partials[number], index, ops.FOLDS[fold].along(total).astype(dtype))
