"""SOAP's link: Adam's, between rotations, with the statistics and the refreshes."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from jaxfused import _trees, fusion
from jaxfused._types import Leaf, Params, PyTree, State, Updates
from jaxfused.transforms.common import leafwise, occasions
from jaxfused.transforms.common import precision as dtypes
from jaxfused.transforms.matrix import views
from jaxfused.transforms.matrix.soap import rotations
from jaxfused.transforms.matrix.soap.rotations import Arithmetic, Frame, Rotated
from jaxfused.transforms.matrix.soap.state import (
    Side,
    Sides,
    SoapState,
    sides_by_path,
    unboxed,
    with_sides,
)
from jaxfused.transforms.matrix.views import View

PrecisionLike: TypeAlias = lax.Precision | str | None
Frames: TypeAlias = Mapping[KeyPath, Frame]

_PRECISIONS = {
    "highest": lax.Precision.HIGHEST,
    "float32": lax.Precision.HIGHEST,
    "high": lax.Precision.HIGH,
    "tensorfloat32": lax.Precision.HIGH,
    "default": lax.Precision.DEFAULT,
}


def checked_precision(precision: PrecisionLike) -> str | None:
    name = precision.name.lower() if isinstance(precision, lax.Precision) else precision
    if name not in (None, "bfloat16", *_PRECISIONS):
        raise ValueError(
            "`precision` must be None, a `jax.lax.Precision`, or one of "
            f"{(*_PRECISIONS, 'bfloat16')}, but is {precision!r}."
        )
    return name


@dataclasses.dataclass(frozen=True)
class Preconditioner:
    """The checked arguments, and the link that they make of Adam's."""

    adam: leafwise.Link
    beta: ArrayLike
    period: ArrayLike
    longest: float | None  # None if it is traced.
    one_sided: bool
    precision: str | None
    choice: views.Choice
    axis_names: tuple[Hashable, ...] | None

    def _lengths(self, view: View | None, leaf: Leaf) -> dict[str, int]:
        """Of the sides that are preconditioned. The basis of a single row would be 1."""
        if view is None or not (leaf.size and dtypes.is_inexact(leaf)):
            return {}
        lengths = rotations.lengths(view).items()
        chosen = [x for x in lengths if 1 < x[1] <= (self.longest or x[1])]
        return dict(sorted(chosen, key=lambda x: x[1])[:1] if self.one_sided else chosen)

    def init(self, params: Params) -> SoapState:
        if self.longest is None:
            raise ValueError(
                "`max_precond_dim` decides the shapes of the state, so `init` cannot take a traced "
                "one. Give `optax.inject_hyperparams` `static_args='max_precond_dim'`."
            )
        matrices = views.find(self.choice, params)

        def sides(path: KeyPath, leaf: Leaf) -> Sides:
            def side(length: int) -> Side:
                like = functools.partial(fusion.for_each_matrix, leaf, matrices[path].batch_axes)
                dtype = dtypes.arithmetic_dtype(leaf.dtype)
                return Side(
                    like(jnp.zeros((length,) * 2, dtype)), like(jnp.eye(length, dtype=dtype))
                )

            return Sides(**{x: side(n) for x, n in self._lengths(matrices.get(path), leaf).items()})

        count, mu, nu = self.adam.init(params)
        return SoapState(count, mu, nu, unboxed(jax.tree.map_with_path(sides, params)))

    def _arithmetic(self, side: Side) -> Arithmetic:
        dtype = side.basis.dtype
        if self.precision == "bfloat16" and dtype == jnp.float32:
            return Arithmetic(dtype, jnp.dtype(jnp.bfloat16), lax.Precision.DEFAULT)
        name = self.precision or jax.default_matmul_precision.value
        name = "default" if name in (None, "bfloat16") else name  # JAX's names for one setting.
        return Arithmetic(dtype, dtype, _PRECISIONS.get(name, lax.Precision.HIGHEST))

    def _frames(self, grads: Updates, state: SoapState, matrices: Mapping[KeyPath, View]) -> Frames:
        """Of the leaves that have sides and a gradient."""
        frames, sides, mus = {}, sides_by_path(state), _trees.by_path(state.mu)
        for path, grad in _trees.by_path(grads).items():
            own = sides[path].by_name()
            got = {name: side.basis.shape for name, side in own.items()}
            lengths = self._lengths(view := matrices.get(path), mus[path])
            stack = [view.shape[i] for i in view.batch_axes] if view else []
            wanted = {name: (*stack, n, n) for name, n in lengths.items()}
            if self.longest is None:
                wanted = {name: shape for name, shape in wanted.items() if name in got}
            if got != wanted:
                raise ValueError(
                    f"`state` has bases of the shapes {got} for `params{keystr(path)}`, but this "
                    f"optimizer needs {wanted}. Either it was made with another `max_precond_dim`, "
                    f"`one_sided` or {self.choice}, or a `shard_map` splits the parameter or its "
                    "bases. That may split only their stacks, and both alike."
                )
            if own and not _trees.is_float0(grad):
                dtypes.check_real(path, grad, mus[path])
                arithmetic = self._arithmetic(next(iter(own.values())))
                frames[path] = Frame(matrices[path], tuple(own), arithmetic)
        return frames

    def update(
        self, updates: Updates, state: State, params: Params = None
    ) -> tuple[Updates, State]:
        _trees.check_state(state, isinstance(state, SoapState), "`soap` or `scale_by_soap`")
        _trees.check_paths(updates, state.mu, "state.mu")
        _trees.check_shapes(updates, state.mu, "state.mu")
        matrices = views.find(self.choice, state.mu if params is None else params)
        frames = self._frames(updates, state, matrices)
        if not frames:
            return self.adam.update(updates, state, params)
        state = self._refreshed(frames, state)
        works, sides = list(frames.values()), _chosen_sides(frames, state)
        results = rotations.forth(works, _chosen(frames, updates), sides, self.axis_names)
        grads, has_bases = _replaced(frames, updates, [x[0] for x in results]), state.count > 0
        updates, state = self.adam.update(grads, state, params)
        # The first gradient only finds the bases. In them it would be diagonal, with noise beside.
        rotated, mus, nus = (
            [jnp.where(has_bases, x, jnp.zeros_like(x)) for x in _chosen(frames, tree)]
            for tree in (updates, state.mu, state.nu)
        )
        state = _with_moments(frames, state, mus, nus)
        updates = _replaced(frames, updates, rotations.back(works, rotated, sides, self.axis_names))
        rate = leafwise.rates(beta=self.beta)["beta"]
        averaged = [
            [_averaged(side, gram, rate) for side, gram in zip(own, grams, strict=True)]
            for own, (_, *grams) in zip(sides, results, strict=True)
        ]
        return updates, _with_sides(frames, state, averaged)

    def _refreshed(self, frames: Frames, state: SoapState) -> SoapState:
        """The refresh that follows a step is done as the next begins.

        Nothing else then reads the old bases, so it works in place, and it needs no gradient.
        """
        period = jnp.asarray(self.period).astype(jnp.int32)
        is_due = (state.count == 1) | ((state.count > 0) & (state.count % period == 0))
        moments = (_chosen(frames, x) for x in (state.mu, state.nu))
        old = list(map(Rotated, *moments, _chosen_sides(frames, state)))
        work = functools.partial(
            rotations.refreshed, [*frames.values()], axis_names=self.axis_names
        )
        mus, nus, sides = zip(*occasions.when(work, is_due, old), strict=True)
        return _with_sides(frames, _with_moments(frames, state, mus, nus), sides)


def _chosen(frames: Frames, tree: PyTree) -> list[jax.Array]:
    return list(map(_trees.by_path(tree).__getitem__, frames))


def _replaced(frames: Frames, tree: PyTree, leaves: Sequence[jax.Array]) -> PyTree:
    return jax.tree.map_with_path(dict(zip(frames, leaves, strict=True)).get, tree)


def _with_moments(
    frames: Frames, state: SoapState, mus: Sequence[jax.Array], nus: Sequence[jax.Array]
) -> SoapState:
    return state._replace(mu=_replaced(frames, state.mu, mus), nu=_replaced(frames, state.nu, nus))


def _chosen_sides(frames: Frames, state: SoapState) -> list[list[Side]]:
    return [list(x.by_name().values()) for x in map(sides_by_path(state).__getitem__, frames)]


def _with_sides(frames: Frames, state: SoapState, sides: Sequence[Sequence[Side]]) -> SoapState:
    by_path = {
        path: Sides(**dict(zip(frame.sides, own, strict=True)))
        for (path, frame), own in zip(frames.items(), sides, strict=True)
    }
    return with_sides(state, by_path)


@jax.jit  # So that sides of one length are traced once.
def _averaged(side: Side, gram: jax.Array, rate: leafwise.Rate) -> Side:
    rate = leafwise.Rate(*(jnp.asarray(x).astype(gram.dtype) for x in rate))
    return side._replace(statistic=rate.average(gram, side.statistic))
