"""torch's optimizers as contestants, replayed from a CUDA graph to spare it Python's cost."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxfused.bench.timing import Contestant


class Peer(NamedTuple):
    """A class of `torch.optim`, its arguments, and the norm to clip to."""

    name: str
    options: dict[str, Any]
    max_norm: float | None = None


def version() -> str | None:
    """torch's version, if it is installed and can use the GPU that JAX uses."""
    if jax.default_backend() != "gpu":
        return None
    try:
        import torch
    except ImportError:
        return None
    return str(torch.__version__) if torch.cuda.is_available() else None


def load_optimizers() -> None:
    """torch imports for seconds when it makes its first optimizer. This one is on the CPU."""
    import torch

    torch.optim.SGD([torch.zeros(1)])


def enter(
    peer: Peer, params: Sequence[jax.Array], grads: Sequence[jax.Array], steps: int
) -> Contestant:
    import torch

    tensors = [torch.from_dlpack(x).clone().requires_grad_() for x in jax.block_until_ready(params)]
    for tensor, grad in zip(tensors, jax.block_until_ready(grads), strict=True):
        tensor.grad = torch.from_dlpack(grad).clone()
    optimizer = getattr(torch.optim, peer.name)(tensors, **peer.options)

    def step() -> None:
        if peer.max_norm is not None:
            torch.nn.utils.clip_grad_norm_(tensors, peer.max_norm, foreach=True)
        optimizer.step()

    step()  # The first step allocates the state, which a graph must not do.
    graph, done = torch.cuda.CUDAGraph(), 1
    with torch.cuda.graph(graph):
        step()

    def advance(repeats: int) -> None:
        nonlocal done
        for _ in range(repeats * steps - done):
            graph.replay()
        done = 0
        torch.cuda.synchronize()

    return Contestant(advance, lambda: [jnp.from_dlpack(t.detach()) for t in tensors])
