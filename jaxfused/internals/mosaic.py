"""Lowers, compiles and calls a Mosaic GPU kernel past Pallas, with its leaves as bare addresses.

For each ref, Pallas writes some twenty operations that describe its shape. With hundreds of leaves
those were most of the time to compile, and XLA 0.11 searches all of them again for each buffer. So
a kernel is lowered without its leaves, and its custom call is made anew with them.

That rests on Mosaic GPU's calling convention: a host function gets an array with the addresses of
the call's operands and then of its results. The probe checks it on a GPU before any step runs.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import source_info_util
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import builtin, llvm
from jaxlib.xla_client import Traceback

from jaxfused._types import Device, PyTree
from jaxfused.internals import contexts

_COMPILERS = threading.Semaphore(4)


def _enclosing(name: str) -> Any:
    op: Any = ir.InsertionPoint.current.block.owner
    while op.operation.name != name:
        op = op.operation.parent
    return op


def name_dumps(name: str) -> None:
    """Names the debug dumps of the kernel that is being traced.

    JAX 0.11 would number them, and the number is part of the kernel. A program's key in the
    persistent cache would then depend on what the process has lowered before.
    """

    @plgpu.inline_mgpu()
    def set_name(_: object) -> None:
        module = _enclosing("builtin.module").operation
        module.attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get(name)

    set_name()


def addresses(count: int) -> ir.Value:
    """A pointer to the addresses, as int64, of the call's first buffers.

    For `inline_mgpu`, and only once in a kernel.
    """
    launch = _enclosing("gpu.launch")
    _, array = launch.operation.parent.regions[0].blocks[0].arguments
    # LLVM would split a plain array into its words, and take long to join them into vectors again.
    parts = f"array<{count // 16} x vector<16xi64>>, array<{count % 16} x i64>"
    table_type = ir.Type.parse(f"!llvm.array<1 x struct<packed ({parts})>>")
    with ir.InsertionPoint(launch):
        table = llvm.load(table_type, array, alignment=8)
    # Mosaic GPU takes this for an argument that is passed by value, as it does its own scratch.
    return builtin.UnrealizedConversionCastOp([array.type], [table]).result


def fragmented(registers: Sequence[ir.Value], layout: Any, dtype: np.dtype) -> mgpu.FragmentedArray:
    """The array of which each thread holds these registers."""
    return mgpu.FragmentedArray(
        _registers=np.array(registers, dtype=object),
        _layout=layout.to_mgpu(),
        _is_signed=mgpu.utils.is_signed(dtype),
    )


def _unsliced(array: jax.Array) -> jax.Array:
    """Keeps XLA from handing a kernel this as a slice of a larger buffer.

    XLA does that to save a copy, with no regard for the kernel. A slice need not have the
    alignment that Mosaic GPU demands, an operand and its aliased result are sliced apart, and an
    update of a fresh result fails to compile. Each array has its own barrier, since a common one
    changed XLA's schedule and led to copies.
    """
    return lax.optimization_barrier(array)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A lowered kernel, which is the target and the configuration of a custom call."""

    target: str
    configuration: Mapping[str, bytes | bool]

    def call(
        self,
        refs: PyTree,
        columns: Sequence[Sequence[jax.Array]],
        fresh: PyTree,
        overwritten: Sequence[int],
        aligned: Iterable[tuple[int, int]] = (),
    ) -> tuple[Any, list[list[jax.Array]]]:
        """Arrays of the types `fresh`, and the new values of the overwritten columns.

        The kernel's buffers are the leaves of `refs`, of `columns` and of `fresh`, in that order.
        `aligned` has the column and leaf of each array that may be read as a slice.
        """
        flatten: Any = jax.tree.flatten  # Its annotation does not resolve.
        operands, operands_tree = flatten((refs, columns))
        _, numbers = operands_tree.unflatten(range(len(operands)))
        results, results_tree = flatten((fresh, [columns[i] for i in overwritten]))
        aliased = [number for i in overwritten for number in numbers[i]]
        aliases = dict(zip(aliased, itertools.count(len(results) - len(aliased))))
        call = jax.ffi.ffi_call(self.target, results, input_output_aliases=aliases)
        spared = {numbers[column][leaf] for column, leaf in aligned}.difference(aliased)
        operands = [x if i in spared else _unsliced(x) for i, x in enumerate(operands)]
        return results_tree.unflatten(map(_unsliced, call(*operands, **self.configuration)))


def compile_ahead(kernel: Kernel, gpu: Device) -> Future[None]:
    """Starts to compile a kernel, while the rest of its program is lowered and optimized.

    XLA would do that last, one kernel after another. Mosaic GPU keeps what it has compiled, so XLA
    then finds it ready. The program made here never runs, and XLA repeats whatever fails in it.
    On two cores this saves 9 to 35% of the time to compile a step of clip + AdamW.
    """

    def jaxfused_compile_ahead() -> Any:
        call = jax.ffi.ffi_call(kernel.target, jax.ShapeDtypeStruct((1,), np.int32))
        return call(**kernel.configuration)

    def in_thread() -> None:
        try:
            with _COMPILERS, jax.default_device(gpu):
                jax.jit(jaxfused_compile_ahead).lower().compile()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    done: Future[None] = Future()
    with contextlib.suppress(RuntimeError):  # Python may be past the end of its main thread.
        threading.Thread(target=in_thread, name="jaxfused", daemon=False).start()
    return done


def _value(attribute: ir.Attribute) -> bytes | bool:
    if isinstance(attribute, ir.BoolAttr):
        return attribute.value
    return ir.StringAttr(attribute).value_bytes


def _only_kernel(module: ir.Module) -> Kernel:
    (main,) = (function.regions[0].blocks[0] for function in module.body)
    (call,) = (op for op in main if op.operation.name == "stablehlo.custom_call")
    if list(call.operands) != list(main.arguments):
        raise NotImplementedError("Pallas passes a kernel other operands than its arguments.")
    configuration: Any = call.attributes["mhlo.backend_config"]
    return Kernel(
        ir.StringAttr(call.attributes["call_target_name"]).value,
        {entry.name: _value(entry.attr) for entry in configuration},
    )


@dataclasses.dataclass(frozen=True)
class _Card(jax.sharding.AbstractDevice):
    """Mosaic GPU builds for the mesh's device if there is one, and else for the default device."""

    compute_capability: str


def lower(
    fn: Callable[..., Any],
    types: PyTree,
    capability: tuple[int, int],
    *,
    x64: bool,
    for_export: bool,
) -> Kernel:
    """The one kernel that `fn` calls, on arrays of these types. They are its `refs`.

    It has only instructions of a card with this compute capability, whatever cards are here.
    """
    card = _Card("jaxfused", None, "gpu", "{}.{}".format(*capability))
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=card)
    options = mlir.LoweringParameters(for_export=for_export)
    with (
        contexts.top_level(),
        jax.enable_x64(x64),
        jax.sharding.use_abstract_mesh(mesh),
        # The persistent cache ignores a program's source paths, but not those inside a kernel.
        source_info_util.user_context(Traceback(), name_stack=source_info_util.NameStack()),
    ):
        traced = jax.jit(fn, keep_unused=True).trace(types)
        lowered = traced.lower(lowering_platforms=("cuda",), _private_parameters=options)
    module: Any = lowered.compiler_ir()
    return _only_kernel(module)
