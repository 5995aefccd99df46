"""Reads the text of a program that XLA has compiled for a GPU."""

import math
import re

_KERNEL = 'custom_call_target="mosaic_gpu'


def kernels(text):
    return text.count(_KERNEL)


def conditionals(text):
    return text.count(" conditional(")


def copied_arrays(text):
    """The number of copies of more than one element."""
    shapes = re.findall(r"\[([\d,]+)\]\S* copy\(", text)
    return sum(math.prod(map(int, shape.split(","))) > 1 for shape in shapes)


def kernels_on_slices(text):
    """The number of kernels inside fusions, where XLA points them into larger buffers."""
    fused = set(re.findall(r" fusion\(.* calls=(%[\w.-]+)", text))
    bodies = re.findall(r"^(%[\w.-]+) \(.*\{\n((?s:.*?))^\}", text, re.MULTILINE)
    return sum(kernels(body) for name, body in bodies if name in fused)
