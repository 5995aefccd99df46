"""torch's optimizers as contestants, replayed from a CUDA graph to spare it Python's cost."""

from collections.abc import Callable, Sequence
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


def start(
    peer: Peer, params: Sequence[jax.Array], grads: Sequence[jax.Array]
) -> tuple[Callable[[], None], Any]:
    """The step, which has run once, and its optimizer. It writes to the arrays that it is given.

    JAX never gives memory back, so torch's parameters, gradients and Adam's moments live in JAX's
    pool. Beside it, those of Llama's tree do not fit on a card of 80 GB.
    """
    import torch

    def shared(x: jax.Array) -> Any:
        return torch.from_dlpack(x.block_until_ready())

    class ZerosFromJax(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if fn is torch.zeros_like:
                return shared(jnp.zeros(args[0].shape, str(args[0].dtype).removeprefix("torch.")))
            return fn(*args, **kwargs or {})

    tensors = [shared(x).requires_grad_() for x in params]
    for tensor, grad in zip(tensors, grads, strict=True):
        tensor.grad = shared(grad)
    optimizer = getattr(torch.optim, peer.name)(tensors, **peer.options)

    def step() -> None:
        if peer.max_norm is not None:
            torch.nn.utils.clip_grad_norm_(tensors, peer.max_norm, foreach=True)
        optimizer.step()

    with ZerosFromJax():
        step()  # The first step allocates the state, which a graph must not do.
    return step, optimizer


def enter(
    peer: Peer, params: Sequence[jax.Array], grads: Sequence[jax.Array], steps: int
) -> Contestant:
    import torch

    step, optimizer = start(peer, params, grads)
    graph, done = torch.cuda.CUDAGraph(), 1
    with torch.cuda.graph(graph):
        step()

    def advance(repeats: int) -> None:
        nonlocal done
        for _ in range(repeats * steps - done):
            graph.replay()
        done = 0
        torch.cuda.synchronize()

    def outcome() -> list[jax.Array]:
        """It keeps the optimizer alive, since the graph has only the addresses of its state."""
        return [jnp.from_dlpack(x.detach()) for x in optimizer.param_groups[0]["params"]]

    return Contestant(advance, outcome)
