"""`explain`: what a step lowers to on an NVIDIA GPU, as facts and as a table."""

import collections
import dataclasses
import functools
import html
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from jax.tree_util import keystr

from jaxfused import _trees
from jaxfused._types import Leaf, Operand, Params, PyTree, State, Updates
from jaxfused._warnings import NotFusedWarning
from jaxfused.fusion import checked, count_parameters, report
from jaxfused.internals import jaxprs, lowering
from jaxfused.pallas import devices, probe
from jaxfused.transforms.matrix import split
from jaxfused.transforms.matrix.soap import state as soap

_HEADER = ("launch", "leaves", "elements", "reads", "writes", "sums", "MB moved")
_TEXT_COLUMNS = (3, 4)
_LIBRARIES = ("jaxfused", "optax")


def _dtypes(names: Sequence[str]) -> str:
    return " + ".join(f"{n} x {name}" for name, n in collections.Counter(names).items()) or "-"


def _row(number: int, launch: report.LaunchFacts) -> tuple[str, ...]:
    writes = _dtypes(launch.writes)
    if launch.writes:
        places = {0: "fresh", len(launch.writes): "in place"}
        writes += ", " + places.get(launch.in_place, f"{launch.in_place} in place")
    return (
        str(number),
        str(launch.leaves),
        f"{launch.elements:,}",
        _dtypes(launch.reads),
        writes,
        str(launch.sums or "-"),
        f"{launch.bytes_moved / 1e6:,.2f}",
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The result of `explain`. It prints as a table, in a notebook too.

    Attributes:
        on_kernels: How many parameters the kernels write.
        updated: How many parameters the step updates with any optimizer. Frozen parameters and
            scalars do not count, and one that is updated twice counts twice. Inside `shard_map`
            the count is for one device.
        launches: The kernel launches in order. A loop's body or a nested `jit` counts once.
        parameters: How many elements the launches on one device update or, if they only sum, read.
        bytes_copied: With `in_backward=True`, the bytes that XLA moves to copy layers out of their
            stacks and back.
        not_fused: A sentence for each thing that stays on plain XLA or costs extra.
        groups: For Muon, NorMuon and SOAP, the paths of the leaves under "muon" or "soap", and
            under "adam". Empty for other optimizers, and for a state that `nnx.split` took apart.
        symmetric_products: How many of Muon's or SOAP's matrix products take their own kernel on
            this machine's GPU. Equal batches count once. They are not among the launches.
        runs_here: Whether this machine has a GPU on which the kernels work.
    """

    launches: tuple[report.LaunchFacts, ...]
    parameters: int
    not_fused: tuple[str, ...]
    runs_here: bool
    groups: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict, hash=False)
    symmetric_products: int = 0
    on_kernels: int = 0
    updated: int = 0
    bytes_copied: int = 0

    @property
    def bytes_per_parameter(self) -> float:
        """The launches' bytes and `bytes_copied`, over `parameters`. Work on XLA is left out."""
        moved = sum(launch.bytes_moved for launch in self.launches) + self.bytes_copied
        return moved / max(self.parameters, 1)

    def _title(self) -> str:
        count = len(self.launches)
        title = (
            f"This step updates {self.on_kernels:,} of {self.updated:,} parameters on the kernels: "
            f"{count or 'no'} launch{'es' * (count != 1)}"
        )
        # Fewer bytes would make a miss look better than a hit.
        if 0 < self.on_kernels == self.updated:
            return f"{title}, {self.bytes_per_parameter:.1f} bytes a parameter."
        return f"{title}."

    def _rows(self) -> list[tuple[str, ...]]:
        rows = [_row(number, launch) for number, launch in enumerate(self.launches, 1)]
        return [_HEADER, *rows] if rows else []

    def _notes(self) -> list[str]:
        notes = list(self.not_fused)
        if not self.launches and not notes:
            notes.append(
                "Nothing here gives jaxfused arrays to work on. "
                "Use one of its optimizers, or put `@jaxfused.fuse_fn` around the train step."
            )
        for name, paths in self.groups.items():
            listed = ", ".join(f"params{path}" for path in paths) or "no leaf"
            notes.append(f"{'SOAP' if name == 'soap' else name.capitalize()} takes {listed}.")
        if self.bytes_copied:
            notes.append(f"Copies of layers move {self.bytes_copied / 1e6:,.2f} MB more.")
        if self.symmetric_products:
            notes.append(f"A kernel does {self.symmetric_products} matrix products.")
        if self.launches and not self.runs_here:
            notes.append(
                "This machine has no GPU that takes them, so here the step runs on plain XLA."
            )
        return notes

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join(
                cell.ljust(widths[i]) if i in _TEXT_COLUMNS else cell.rjust(widths[i])
                for i, cell in enumerate(row)
            )
            for row in rows
        ]
        return "\n".join([self._title(), *table, *self._notes()])

    def _repr_html_(self) -> str:
        def cells(row: Sequence[str], tag: str) -> str:
            return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)

        rows = [f"<tr>{cells(row, 'td' if i else 'th')}</tr>" for i, row in enumerate(self._rows())]
        table = (
            f"<table><thead>{rows[0]}</thead><tbody>{''.join(rows[1:])}</tbody></table>"
            if rows
            else ""
        )
        return cells([self._title()], "p") + table + cells(self._notes(), "p")


def _is_dynamic(leaf: Leaf) -> bool:
    return _trees.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _trace_optimizer(tx: optax.GradientTransformation, params: Params, **extra_args: Any) -> Any:
    """An unchanged optax step, with gradients like the parameters, that donates what it can."""
    params, tx = jax.tree.map(lambda x: x if _is_dynamic(x) else None, params), checked(tx)
    dynamic = {k: x for k, x in extra_args.items() if all(map(_is_dynamic, jax.tree.leaves(x)))}

    def train_step(
        params: Params, state: State, grads: Updates, dynamic: PyTree
    ) -> tuple[Params, State]:
        updates, state = tx.update(grads, state, params, **extra_args | dynamic)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, params)
    grads = params.fast if isinstance(params, optax.LookaheadParams) else params
    return jax.jit(train_step, donate_argnums=(0, 1)).trace(params, state, grads, dynamic)


def _as_partial(fn: Callable[..., Any]) -> functools.partial[Any] | None:
    """Also of `nnx.cached_partial`, which keeps the step and its objects in a closure."""
    if getattr(getattr(fn, "__code__", None), "co_name", None) == "cache_args_wrapper":
        held = inspect.getclosurevars(fn).nonlocals
        return functools.partial(held["f"], *held["cached_args"])
    return fn if isinstance(fn, functools.partial) and hasattr(fn.func, "trace") else None


def _trace_function(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if partial := _as_partial(fn):
        return _trace_function(partial.func, (*partial.args, *args), partial.keywords | kwargs)
    if hasattr(fn, "trace"):
        traced = fn.trace(*args, **kwargs)
        return getattr(traced, "traced", traced)  # NNX wraps JAX's.
    # Equinox's `jit` shows up in a jaxpr as one call, which says what is donated.
    arrays, skeleton = _trees.split((args, kwargs), _is_dynamic)

    def call(*arrays: Operand) -> list[Any]:
        args, kwargs = skeleton.fill(arrays)
        result = fn(*args, **kwargs)
        given = set(map(id, arrays))
        changed = [x for x in jax.tree.leaves((args, kwargs)) if id(x) not in given]
        return list(filter(_trees.is_array, changed + jax.tree.leaves(result)))

    donated = jaxprs.donated_to_calls(jax.make_jaxpr(call)(*arrays).jaxpr)
    return jax.jit(call, donate_argnums=donated).trace(*arrays)


def _makes_a_transformation(target: Any) -> bool:
    """Whether this is a function such as `adamw`, ours or optax's."""
    if not inspect.isfunction(target) or str(target.__module__).split(".")[0] not in _LIBRARIES:
        return False
    return "GradientTransformation" in str(inspect.signature(target).return_annotation)


def _groups(tree: PyTree) -> dict[str, tuple[str, ...]]:
    groups = split.groups_in(tree)
    for name, path in soap.groups_in(tree):
        groups[name] = (*groups.get(name, ()), keystr(path))
    return groups


def explain(target: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """What a step lowers to on an NVIDIA GPU. Nothing is run, and no GPU is needed.

    `explain(tx, params, **extra_args)` explains `tx.update` and `optax.apply_updates` under one
    `jit`, with parameters and state donated. `explain(jitted_train_step, *args)` explains a whole
    step as it is. Arrays may be `jax.ShapeDtypeStruct`s.

    Args:
        target: A gradient transformation, or a function such as a jitted train step.
        *args: The parameters for a transformation, or else the function's arguments.
        **kwargs: Extra arguments of `update`, or else the function's keyword arguments.

    Examples:
        >>> tx = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.adamw(1e-3))
        >>> plan = jaxfused.explain(tx, {"w": jnp.ones((64, 64)), "b": jnp.ones(64)})
        >>> len(plan.launches), plan.bytes_per_parameter, plan.not_fused
        (2, 32.0, ())
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotFusedWarning)  # The explanation holds them.
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        if is_tx := hasattr(target, "init") and hasattr(target, "update"):
            if len(args) != 1:
                raise TypeError(
                    "`explain(tx, params)` takes the parameters alone, "
                    f"but got {len(args)} arguments after `tx`."
                )
            traced = _trace_optimizer(target, *args, **kwargs)
        elif _makes_a_transformation(target):
            raise TypeError(
                f"`explain` needs a gradient transformation, but got `{target.__name__}` itself. "
                "Call it with its hyperparameters first."
            )
        elif callable(target):
            traced = _trace_function(target, args, kwargs)
        else:
            raise TypeError(
                f"`explain` needs a gradient transformation or a function, but got {target!r}."
            )
        found = report.read(lowering.for_reading(traced, "cuda"))
    updated = count_parameters(traced.jaxpr) or found.updated
    return Explanation(
        tuple(found.launches),
        found.parameters or sum(launch.elements for launch in found.launches),
        tuple(found.not_fused),
        runs_here=bool(devices.gpus()) and probe.failure() is None,
        groups=_groups(traced.args_info if is_tx else (args, kwargs)),
        symmetric_products=found.symmetric_products,
        on_kernels=min(found.updated, updated),
        updated=updated,
        bytes_copied=found.bytes_copied,
    )
