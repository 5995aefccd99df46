"""What SOAP has `each_matrix` do: take matrices into their bases and back, and refresh those."""

import abc
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused import fusion
from jaxfused.fusion import Products
from jaxfused.transforms.matrix.soap import eigenbasis
from jaxfused.transforms.matrix.soap.products import product
from jaxfused.transforms.matrix.soap.state import Side
from jaxfused.transforms.matrix.views import View

_BFLOAT16 = np.dtype(jnp.bfloat16)
_GRAM = "bik,bjk->bij"  # Of rows. Columns are transposed, so that fewer kernels are compiled.
Names = tuple[Hashable, ...] | None


class Arithmetic(NamedTuple):
    dtype: np.dtype  # Of the bases.
    operand_dtype: np.dtype
    precision: lax.Precision

    def method(self, products: Products) -> eigenbasis.Method:
        """Statistics only steer the bases. In those, 8 bits resolve small eigenvalues too."""
        is_coarse = self.dtype == jnp.float32 and self.precision is not lax.Precision.HIGHEST
        has_11_bits = is_coarse and products is Products.TF32
        statistic_dtype = _BFLOAT16 if has_11_bits else self.operand_dtype
        return eigenbasis.Method(self.dtype, has_11_bits, statistic_dtype)


@dataclasses.dataclass(frozen=True)
class Frame:
    """How a leaf is rotated."""

    view: View
    sides: tuple[str, ...]  # "rows", "columns" or both.
    arithmetic: Arithmetic

    @property
    def stack_axes(self) -> tuple[int, ...]:
        """Of an array of its sides."""
        return tuple(range(len(self.view.batch_axes)))


@dataclasses.dataclass(frozen=True)
class _Rotation(abc.ABC):
    """A `BatchFunction` of matrices and their bases, for a frame of one matrix."""

    frame: Frame

    def turned(self, leaves: jax.Array, bases: Sequence[jax.Array], *, back: bool) -> jax.Array:
        dtype, precision = self.frame.arithmetic.operand_dtype, self.frame.arithmetic.precision
        x = jax.vmap(self.frame.view.to_matrix)(leaves).astype(dtype)
        for side, basis in zip(self.frame.sides, bases, strict=True):
            if side == "rows":
                x = product(basis.astype(dtype), x, precision, adjoint_x=back)
            else:
                x = product(x, basis.astype(dtype), precision, adjoint_y=not back)
        return x

    def as_leaves(self, x: jax.Array) -> jax.Array:
        return jax.vmap(self.frame.view.from_matrix)(x)

    @abc.abstractmethod
    def __call__(
        self, arrays: Sequence[jax.Array], shared: Sequence[jax.Array], products: Products
    ) -> list[jax.Array]: ...


class _Back(_Rotation):
    def __call__(
        self, arrays: Sequence[jax.Array], shared: Sequence[jax.Array], products: Products
    ) -> list[jax.Array]:
        return [self.as_leaves(self.turned(arrays[0], arrays[1:], back=True))]


class _Forth(_Rotation):
    """It also gives each side's Gram matrix, in the place of that side's basis."""

    def __call__(
        self, arrays: Sequence[jax.Array], shared: Sequence[jax.Array], products: Products
    ) -> list[jax.Array]:
        x, arithmetic = self.turned(arrays[0], arrays[1:], back=False), self.frame.arithmetic

        def gram(side: str) -> jax.Array:
            y = x if side == "rows" else jnp.conj(x).mT
            y = y.astype(arithmetic.method(products).statistic_dtype)
            if fusion.suits_symmetric_kernel(_GRAM, y):
                with jax.default_matmul_precision("default"):
                    return fusion.symmetric_product(_GRAM, y, y, jnp.float32([1, 0, 0]))
            return product(y, y, arithmetic.precision, adjoint_y=True)

        return [self.as_leaves(x), *map(gram, self.frame.sides)]


class _Moments(_Rotation):
    """Takes `mu` into new bases, and puts `nu` in their order. The orders follow the bases."""

    def __call__(
        self, arrays: Sequence[jax.Array], shared: Sequence[jax.Array], products: Products
    ) -> list[jax.Array]:
        (mu, nu, *rest), sides = arrays, self.frame.sides

        def ordered(nu: jax.Array, *orders: jax.Array) -> jax.Array:
            nu = self.frame.view.to_matrix(nu)
            given = dict(zip(sides, orders, strict=True))
            axes = (given.get(x, jnp.arange(n)) for x, n in lengths(self.frame.view).items())
            return eigenbasis.permuted(nu, *axes)

        mu = self.turned(mu, rest[: len(sides)], back=False)
        return [self.as_leaves(mu), self.as_leaves(jax.vmap(ordered)(nu, *rest[len(sides) :]))]


@dataclasses.dataclass(frozen=True)
class _Refresh:
    """A `BatchFunction` of sides, so that one batch has all sides of a length."""

    arithmetic: Arithmetic

    def __call__(
        self, arrays: Sequence[jax.Array], shared: Sequence[jax.Array], products: Products
    ) -> list[jax.Array]:
        sides, order = eigenbasis.refreshed(Side(*arrays[:2]), self.arithmetic.method(products))
        return [*sides, order]


def _work(
    kind: type[_Rotation], frame: Frame, dtypes: Sequence[np.dtype], leaves: int = 1
) -> fusion.Work:
    """For `leaves` arrays of the leaf's shape, and as many for each side."""
    view = frame.view
    axes = (view.batch_axes,) * leaves + (frame.stack_axes,) * (leaves * len(frame.sides))
    cost = view.fan_in * view.fan_out * sum(lengths(view)[side] for side in frame.sides)
    fn = kind(dataclasses.replace(frame, view=view.of_one))
    return fusion.Work(fn, axes, tuple(dtypes), cost)


def lengths(view: View) -> dict[str, int]:
    return {"rows": view.of_one.fan_in, "columns": view.of_one.fan_out}


def _bases(sides: Sequence[Side]) -> Iterator[jax.Array]:
    return (side.basis for side in sides)


def forth(
    frames: Sequence[Frame],
    grads: Sequence[jax.Array],
    sides: Sequence[Sequence[Side]],
    axis_names: Names,
) -> list[list[jax.Array]]:
    """For each leaf: its gradient in its bases, and then the Gram matrices of that."""
    works = [_work(_Forth, x, [x.arithmetic.dtype] * (1 + len(x.sides))) for x in frames]
    leaves = [[x, *_bases(own)] for x, own in zip(grads, sides, strict=True)]
    return fusion.each_matrix(works, leaves, [], axis_names)


def back(
    frames: Sequence[Frame],
    rotated: Sequence[jax.Array],
    sides: Sequence[Sequence[Side]],
    axis_names: Names,
) -> list[jax.Array]:
    works = [_work(_Back, frame, [frame.arithmetic.dtype]) for frame in frames]
    leaves = [
        [x.astype(frame.arithmetic.operand_dtype), *_bases(own)]
        for frame, x, own in zip(frames, rotated, sides, strict=True)
    ]
    return [x for (x,) in fusion.each_matrix(works, leaves, [], axis_names, in_order=False)]


class Rotated(NamedTuple):
    """All of a leaf's state that depends on its bases."""

    mu: jax.Array
    nu: jax.Array
    sides: list[Side]


def refreshed(
    frames: Sequence[Frame], states: Sequence[Rotated], axis_names: Names
) -> list[Rotated]:
    """The states in new bases. Derivatives take those for constants."""
    mus = back(frames, [x.mu for x in states], [x.sides for x in states], axis_names)
    works, leaves = [], []
    for frame, state, mu in zip(frames, states, mus, strict=True):
        # A basis can be overwritten only once `mu` has been taken out of it.
        for side in lax.optimization_barrier(lax.stop_gradient((state.sides, mu)))[0]:
            shape, dtypes = side.basis.shape, (side.basis.dtype,) * 2 + (np.dtype(np.int32),)
            fn, cost = _Refresh(frame.arithmetic), math.prod(shape[-1:] * 3)
            works.append(fusion.Work(fn, (frame.stack_axes,) * 3, dtypes, cost, is_spread=True))
            leaves.append([*side, jnp.zeros(shape[:-1], jnp.int32)])
    results = iter(fusion.each_matrix(works, leaves, [], axis_names, in_order=False))
    works, leaves, new_sides = [], [], []
    for frame, state, mu in zip(frames, states, mus, strict=True):
        statistics, bases, orders = zip(*(next(results) for _ in frame.sides), strict=True)
        works.append(_work(_Moments, frame, [state.mu.dtype, state.nu.dtype], leaves=2))
        leaves.append([mu, state.nu, *bases, *orders])
        new_sides.append(list(map(Side, statistics, bases)))
    moments = fusion.each_matrix(works, leaves, [], axis_names, in_order=False)
    return [Rotated(mu, nu, own) for (mu, nu), own in zip(moments, new_sides, strict=True)]
