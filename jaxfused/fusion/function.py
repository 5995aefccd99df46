"""`fuse_fn`: traces a function of pytrees once, and hands its jaxpr to the primitive."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np
from jax.interpreters import mlir
from jax.tree_util import keystr

from jaxfused import _trees
from jaxfused.fusion import choice, primitive
from jaxfused.fusion.look_back import LookBack
from jaxfused.fusion.route import Implementation, Route, check_implementation

P = ParamSpec("P")
R = TypeVar("R")

mlir.register_lowering(primitive.fused_p, choice.lower, cacheable=False)

_ARRAY = object()


@dataclasses.dataclass(frozen=True)
class _Skeleton:
    """A pytree without its arrays."""

    structure: Any
    leaves: list[Any]

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.structure.unflatten([next(rest) if x is _ARRAY else x for x in self.leaves])


def _split(tree: Any) -> tuple[list[Any], _Skeleton]:
    def static(leaf: Any) -> Any:
        if _trees.is_float0(leaf):  # It holds no data, even as a tracer.
            return np.zeros(leaf.shape, jax.dtypes.float0)
        return _ARRAY if _trees.is_array(leaf) else leaf

    leaves, structure = jax.tree.flatten(tree)
    return list(filter(_trees.is_array, leaves)), _Skeleton(structure, list(map(static, leaves)))


def _refuse_lost_changes(args: Any, before: Sequence[Any], results: Sequence[Any]) -> None:
    """The function works on a copy of its arguments' containers, so it must return any change."""
    known = set(map(id, [*before, *results]))
    for path, leaf in jax.tree.leaves_with_path(args):
        if _trees.is_array(leaf) and id(leaf) not in known:
            raise ValueError(
                f"The fused function changed `{('args', 'kwargs')[path[0].idx]}{keystr(path[1:])}` "
                "in place, and the change would be lost. Return the changed argument."
            )


class Traced:
    """A function of pytrees, traced once, at the call. What is not an array is static."""

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        arrays, arguments = _split((args, kwargs))
        self._look_back = look_back = LookBack(arrays)
        skeletons = []

        def fused(*sources: Any) -> list[Any]:
            before = look_back.replay(sources)
            args, kwargs = arguments.fill(before)
            results, skeleton = _split(fn(*args, **kwargs))
            _refuse_lost_changes((args, kwargs), before, results)
            skeletons.append(skeleton)
            return results

        self._jaxpr = jax.make_jaxpr(fused)(*look_back.sources)
        self._results = skeletons[0]

    @property
    def result_types(self) -> Any:
        """The function's result, with `jax.ShapeDtypeStruct`s for arrays."""
        return self._results.fill(
            [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in self._jaxpr.out_avals]
        )

    def run(self, route: Route) -> Any:
        route = dataclasses.replace(route, hidden_cast=self._look_back.stopped_before_a_cast())
        return self._results.fill(primitive.bind(self._jaxpr, self._look_back.sources, route))


def runs_in_python(implementation: Implementation) -> bool:
    """Under `jax.disable_jit` the user wants to see values, so nothing is traced."""
    return jax.config.values["jax_disable_jit"] and implementation != "pallas"


@overload
def fuse_fn(fn: Callable[P, R], *, implementation: Implementation = None) -> Callable[P, R]: ...
@overload
def fuse_fn(
    *, implementation: Implementation = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def fuse_fn(fn: Callable[..., Any] | None = None, *, implementation: Implementation = None) -> Any:
    """Runs a function's elementwise work and whole-array sums as kernels over many leaves.

    Anything else in it stays ordinary JAX. The function takes and returns pytrees, whose leaves
    are static unless they are arrays. Use it as `@fuse_fn` or `@fuse_fn(implementation=...)`.

    Args:
        fn: A pure function, such as all of a train step that follows the gradients.
        implementation: None takes the kernels where they can run and pay, and plain XLA elsewhere.
            "xla" never takes them. "pallas" always does, and raises at lowering where it cannot.

    >>> @jaxfused.fuse_fn
    ... def average(slow, fast):
    ...     return jax.tree.map(lambda s, f: 0.75 * s + 0.25 * f, slow, fast)
    >>> print(average({"w": jnp.zeros(2)}, {"w": jnp.ones(2)})["w"])
    [0.25 0.25]
    """
    check_implementation(implementation)
    if fn is None:
        return functools.partial(fuse_fn, implementation=implementation)
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, but is {fn!r}. For an optimizer, use `fuse`.")

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if runs_in_python(implementation):
            return fn(*args, **kwargs)
        return Traced(fn, *args, **kwargs).run(Route(implementation))

    return fused
