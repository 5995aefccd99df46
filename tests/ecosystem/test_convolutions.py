"""The convolutions that the optimizers train: JAX's own, on cuDNN."""

import re

import equinox as eqx
import jax
import numpy as np
import pytest

from tests.support import references as ref

OPTIONS = {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}


def numpy_passes(weight, x, cotangent, stride=1, padding=0, dilation=1, groups=1):
    """The output, and the gradients of the weight and the input, one tap at a time."""
    weight, x, cotangent = (np.asarray(a, np.float64) for a in (weight, x, cotangent))
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2)
    y, d_weight, d_padded = map(np.zeros_like, (cotangent, weight, padded))
    inputs, outputs = weight.shape[1], len(weight) // groups
    for group, row, column in np.ndindex(groups, *weight.shape[2:]):
        ins, outs = (slice(group * n, (group + 1) * n) for n in (inputs, outputs))
        rows, columns = (
            slice(tap * dilation, tap * dilation + (size - 1) * stride + 1, stride)
            for tap, size in zip((row, column), y.shape[2:], strict=True)
        )
        window, tap = (slice(None), ins, rows, columns), (outs, slice(None), row, column)
        y[:, outs] += np.einsum("nihw,oi->nohw", padded[window], weight[tap])
        d_weight[tap] = np.einsum("nihw,nohw->oi", padded[window], cotangent[:, outs])
        d_padded[window] += np.einsum("nohw,oi->nihw", cotangent[:, outs], weight[tap])
    inner = slice(padding, -padding or None)
    return y, d_weight, d_padded[:, :, inner, inner]


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("option", OPTIONS)
def test_all_three_passes_agree_with_float64_and_run_on_cudnn(option, on_gpu):
    options = {option: OPTIONS[option]}
    layer = eqx.nn.Conv2d(8, 16, 3, use_bias=False, key=jax.random.key(0), **options)
    x = ref.draw([(4, 8, 11, 9)])["leaf0000"]
    cotangent = ref.draw([jax.eval_shape(jax.vmap(layer), x).shape], seed=1)["leaf0000"]

    def passes(layer, x, cotangent):
        y, backward = jax.vjp(lambda layer, x: jax.vmap(layer)(x), layer, x)
        d_layer, d_x = backward(cotangent)
        return y, d_layer.weight, d_x

    compiled = jax.jit(passes).lower(layer, x, cotangent).compile()
    expected = numpy_passes(layer.weight, x, cotangent, **options)
    # A GPU rounds float32 operands to 11 bits.
    ref.assert_close(compiled(layer, x, cotangent), expected, 2e-3 if on_gpu else 1e-5)
    calls = re.findall(r'custom_call_target="__cudnn\$conv', compiled.as_text())
    assert len(calls) == (3 if on_gpu else 0)
