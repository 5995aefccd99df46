"""Fewer instructions for the same results, in the programs that are bound by their number.

LLVM converts one element at a time, and knows nothing of the range of a root. AdamW with 24-bit
weights and 8-bit moments takes 85 instructions an element even so, nearly half of them on the
integer and logic pipe, and 168 registers a thread.
"""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxfused.pallas.multi_tensor.program import Instruction, Operation, Program

# PTX, with the number of elements that it takes at once. See `memory.assembly`.
_WIDEN = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", 2
_DIVIDE = "{ .reg .f32 r; rcp.approx.ftz.f32 r, $2; mul.rn.f32 $0, $1, r; }", 1
_PACK = "{{ .reg .b32 high; {0} high, $4, $3, 0; {0} $0, $2, $1, high; }}"
_SATURATE = {
    np.dtype(dtype): (_PACK.format(f"cvt.pack.sat.{name}.s32.b32"), 4)
    for dtype, name in ((np.uint8, "u8"), (np.int8, "s8"))
}
ASSEMBLY = Operation("assembly", lambda *_: False, None, None, (), widens=False)


class _Registers:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._first = len(program.arrays) + len(program.scalars)

    def args(self, register: int, name: str) -> tuple[int, ...]:
        """Those of the instruction that makes a register, if it has this name."""
        if register < self._first:
            return ()
        operation, args, *_ = self._program.instructions[register - self._first]
        return args if operation.name == name else ()

    def is_scalar(self, register: int) -> bool:
        return len(self._program.arrays) <= register < self._first

    def constant(self, register: int) -> object:
        if not self.is_scalar(register):
            return None
        dtype, constant, *_ = self._program.scalars[register - len(self._program.arrays)]
        return constant and np.frombuffer(constant, dtype).item()

    def is_root_and_scalar(self, register: int) -> bool:
        """A root is zero, infinite or between 2^-75 and 2^64, and a scalar beside it an epsilon.

        So the sum needs none of the scaling with which a division guards against extreme divisors.
        """
        terms = self.args(register, "add")
        return any(map(self.is_scalar, terms)) and any(self.args(x, "sqrt") for x in terms)

    def before_limit(self, register: int, most: int) -> tuple[int, ...]:
        """The `x` of `min(x, most)`, if a shift has cleared its sign bit."""
        pair = self.args(register, "min")
        shifted = pair and self.args(pair[0], "shift_right_logical")
        is_it = shifted and self.constant(shifted[1]) and self.constant(pair[1]) == most
        return pair[:1] if is_it else ()


def _instructions(program: Program) -> Iterator[Instruction]:
    registers = _Registers(program)
    for instruction in program.instructions:
        (operation, args, dtype, _), code = instruction, None
        if operation.name == "div" and dtype == np.float32:
            code = _DIVIDE if registers.is_root_and_scalar(args[1]) else None
        elif operation.name == "convert_element_type" and dtype == np.float32:
            code = _WIDEN if program.dtype(args[0]) == jnp.bfloat16 else None
        elif operation.name == "convert_element_type" and dtype in _SATURATE:
            unlimited = registers.before_limit(args[0], np.iinfo(dtype).max)
            code, args = _SATURATE[dtype] if unlimited else None, unlimited
        params = ("code", code), ("dtype", dtype)
        yield Instruction(ASSEMBLY, args, dtype, params) if code else instruction


def taken(program: Program) -> Program:
    return dataclasses.replace(program, instructions=tuple(_instructions(program)))
