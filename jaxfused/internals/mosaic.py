"""Lowers, compiles and calls a Mosaic GPU kernel past Pallas, with its leaves as bare addresses.

For each ref, Pallas writes some twenty operations that describe its shape. With hundreds of leaves
those were most of the time to compile, and XLA 0.11 searches all of them again for each buffer. So
a kernel is lowered without its leaves, and its custom call is made anew with them.

That rests on Mosaic GPU's calling convention: a host function gets an array with the addresses of
the call's operands and then of its results. The probe checks it on a GPU before any step runs.
"""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import builtin, llvm

_COMPILERS = concurrent.futures.ThreadPoolExecutor(4, "jaxfused")


def addresses(count: int) -> ir.Value:
    """A pointer to the addresses, as int64, of the call's first buffers.

    For `inline_mgpu`, and only once in a kernel.
    """
    launch: Any = ir.InsertionPoint.current.block.owner
    while launch.operation.name != "gpu.launch":
        launch = launch.operation.parent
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


def _whole(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Keeps XLA from making these slices of larger buffers.

    It would do so for an operand or a result even if the two are aliased. The kernel would then
    write into the operand's buffer, and the result would be garbage.
    """
    return lax.optimization_barrier(list(arrays))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A lowered kernel, which is the target and the configuration of a custom call."""

    target: str
    configuration: Mapping[str, bytes | bool]

    def call(
        self,
        refs: Any,
        columns: Sequence[Sequence[jax.Array]],
        fresh: Any,
        overwritten: Sequence[int],
    ) -> tuple[Any, list[list[jax.Array]]]:
        """Arrays of the types `fresh`, and the new values of the overwritten columns.

        The kernel's buffers are the leaves of `refs`, of `columns` and of `fresh`, in that order.
        """
        columns = [_whole(x) if i in overwritten else x for i, x in enumerate(columns)]
        flatten: Any = jax.tree.flatten  # Its annotation does not resolve.
        operands, operands_tree = flatten((refs, columns))
        _, numbers = operands_tree.unflatten(range(len(operands)))
        results, results_tree = flatten((fresh, [columns[i] for i in overwritten]))
        aliased = [number for i in overwritten for number in numbers[i]]
        aliases = dict(zip(aliased, itertools.count(len(results) - len(aliased))))
        call = jax.ffi.ffi_call(self.target, results, input_output_aliases=aliases)
        made, written = results_tree.unflatten(call(*operands, **self.configuration))
        return made, list(map(_whole, written))


def compile_ahead(kernel: Kernel, gpu: Any) -> concurrent.futures.Future[None]:
    """Starts to compile a kernel, while the rest of its program is lowered and optimized.

    XLA would do that last, one kernel after another. Mosaic GPU keeps what it has compiled, so XLA
    then finds it ready. The program made here never runs, and XLA repeats whatever fails in it.
    """

    def jaxfused_compile_ahead() -> Any:
        call = jax.ffi.ffi_call(kernel.target, jax.ShapeDtypeStruct((1,), np.int32))
        return call(**kernel.configuration)

    def in_thread() -> None:
        with jax.default_device(gpu):
            jax.jit(jaxfused_compile_ahead).lower().compile()

    return _COMPILERS.submit(in_thread)


def _value(attribute: ir.Attribute) -> bytes | bool:
    if isinstance(attribute, ir.BoolAttr):
        return attribute.value
    return ir.StringAttr(attribute).value_bytes


def _only_kernel(module: ir.Module, operands: int) -> Kernel:
    ops = (op for function in module.body for op in function.regions[0].blocks[0])
    (call,) = (op for op in ops if op.operation.name == "stablehlo.custom_call")
    if len(call.operands) != operands:
        raise NotImplementedError(f"Pallas passes {len(call.operands)} operands, not {operands}.")
    configuration: Any = call.attributes["mhlo.backend_config"]
    return Kernel(
        ir.StringAttr(call.attributes["call_target_name"]).value,
        {entry.name: _value(entry.attr) for entry in configuration},
    )


def lower(
    fn: Callable[..., Any], types: Any, *, x64: bool, device: Any, for_export: bool
) -> Kernel:
    """The one kernel that `fn` calls, on arrays of these types. They are its `refs`."""

    def in_thread() -> Kernel:
        with jax.enable_x64(x64), jax.default_device(device), jax.no_tracing(False):
            traced = jax.jit(fn, keep_unused=True).trace(types)
            options = mlir.LoweringParameters(for_export=for_export)
            lowered = traced.lower(lowering_platforms=("cuda",), _private_parameters=options)
        module: Any = lowered.compiler_ir()
        return _only_kernel(module, len(jax.tree.leaves(types)))

    # JAX's tracing and lowering state is per thread, and the caller is mid-lowering.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(in_thread).result()
