"""torch's fused AdamW as a contestant, replayed from a CUDA graph to spare it Python's cost."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused.bench.timing import Contestant


def version() -> str | None:
    """torch's version, if it is installed and can use the GPU that JAX uses."""
    if jax.default_backend() != "gpu":
        return None
    try:
        import torch
    except ImportError:
        return None
    return str(torch.__version__) if torch.cuda.is_available() else None


def enter(
    params: Sequence[jax.Array],
    grads: Sequence[jax.Array],
    steps: int,
    max_norm: float | None,
    **adamw: Any,
) -> Contestant:
    import torch

    tensors = [torch.from_dlpack(x).clone().requires_grad_() for x in jax.block_until_ready(params)]
    for tensor, grad in zip(tensors, jax.block_until_ready(grads), strict=True):
        tensor.grad = torch.from_dlpack(grad).clone()
    optimizer = torch.optim.AdamW(tensors, fused=True, capturable=True, **adamw)

    def step() -> None:
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(tensors, max_norm, foreach=True)
        optimizer.step()

    step()  # The first step allocates the state, which a graph must not do.
    graph, done = torch.cuda.CUDAGraph(), 1
    with torch.cuda.graph(graph):
        step()

    def advance() -> None:
        nonlocal done
        for _ in range(steps - done):
            graph.replay()
        done = 0
        torch.cuda.synchronize()

    return Contestant(advance, lambda: [jnp.from_dlpack(t.detach()) for t in tensors])
