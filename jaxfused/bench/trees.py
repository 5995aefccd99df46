"""The shapes of the parameters of public architectures, and random trees of them."""

import functools
import itertools
from collections.abc import Sequence

import jax

from jaxfused._types import PyTree

Shapes = list[tuple[int, ...]]

RESNET50_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # width, blocks
# On Hopper, XLA starts a kernel before the one ahead of it has ended, and has it wait for its
# inputs. But `ptxas` can move a load in front of that wait. It does so in the draw of GPT-2's
# matrices: on a shared H200, one new process in thirty got other numbers in part of one.
IN_ORDER = {"xla_gpu_enable_pdl": False}


def key(seed: int) -> jax.Array:
    return jax.random.key(seed, impl="rbg")  # It compiles much faster than the default.


@functools.partial(jax.jit, static_argnums=(1, 2), compiler_options=IN_ORDER)
def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return (0.002 * jax.random.normal(key(seed), shape)).astype(dtype)


def types(shapes: Sequence[tuple[int, ...]], dtype: str) -> list[jax.ShapeDtypeStruct]:
    """The dtype "mixed" is bfloat16 for matrices and float32 for vectors."""
    vector, matrix = ("float32", "bfloat16") if dtype == "mixed" else (dtype, dtype)
    return [jax.ShapeDtypeStruct(shape, matrix if shape[1:] else vector) for shape in shapes]


def size_bytes(tree: PyTree) -> int:
    """Of arrays, or of their types."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def draw(shapes: Sequence[tuple[int, ...]], dtype: str, seed: int) -> list[jax.Array]:
    """Seeds 0 and 1 give independent trees."""
    leaves = enumerate(types(shapes, dtype))
    return [_normal(2 * i + seed, x.shape, x.dtype.name) for i, x in leaves]


def gpt2(width: int = 768) -> Shapes:
    """By default GPT-2 small: 124M parameters in 148 leaves."""
    norm: Shapes = [(width,)] * 2

    def dense(inputs: int, outputs: int) -> Shapes:
        return [(inputs * width, outputs * width), (outputs * width,)]

    layer = norm + dense(1, 3) + dense(1, 1) + norm + dense(1, 4) + dense(4, 1)
    return [(50257, width), (1024, width), *layer * 12, *norm]


def gpt2_stacked() -> Shapes:
    """The same in 16 leaves, with the layers stacked as for `scan`."""
    shapes = gpt2()
    return [*shapes[:2], *((12, *shape) for shape in shapes[2:14]), *shapes[-2:]]


def llama_stacked(layers: int = 16, vocabulary: int = 128256, width: int = 2048) -> Shapes:
    """`llama` in 11 leaves: the embedding, the layers stacked as for `scan`, and a last gain."""
    embedding, *layer, gain = llama(1, vocabulary, width)
    return [embedding, *((layers, *shape) for shape in layer), gain]


def resnet50() -> Shapes:
    """ResNet-50: 25.6M parameters in 161 leaves."""

    def conv_and_norm(side: int, inputs: int, outputs: int) -> Shapes:
        return [(side, side, inputs, outputs), (outputs,), (outputs,)]

    shapes, channels = conv_and_norm(7, 3, 64), 64
    for width, blocks in RESNET50_STAGES:
        for block in range(blocks):
            shapes += conv_and_norm(1, channels, width)
            shapes += conv_and_norm(3, width, width)
            shapes += conv_and_norm(1, width, 4 * width)
            if block == 0:
                shapes += conv_and_norm(1, channels, 4 * width)
            channels = 4 * width
    return [*shapes, (channels, 1000), (1000,)]


def _projections(width: int, keys: int, hidden: int) -> Shapes:
    """A Llama layer's query, key, value, output, gate, up and down matrices."""
    attention = [(width, n) for n in (width, keys, keys, width)]
    return [*attention, (width, hidden), (width, hidden), (hidden, width)]


def llama(layers: int = 16, vocabulary: int = 128256, width: int = 2048) -> Shapes:
    """By default Llama 3.2 1B: 1.24B parameters in 146 leaves."""
    layer = [(width,), (width,), *_projections(width, width // 4, 4 * width)]
    return [(vocabulary, width), *layer * layers, (width,)]


def gpt2_matrices(width: int = 768) -> Shapes:
    """The 48 that Muon takes: all but the embeddings."""
    return [shape for shape in gpt2(width)[2:] if len(shape) == 2]


def llama_matrices() -> Shapes:
    """The 112 that Muon takes: all but the embedding."""
    return [shape for shape in llama()[1:] if len(shape) == 2]


def experts() -> Shapes:
    """Two layers of DeepSeek-V2-Lite's 64 experts: 1.1B parameters in 384 matrices and 6 leaves."""
    return [(64, 2048, 1408), (64, 2048, 1408), (64, 1408, 2048)] * 2


def lora() -> Shapes:
    """Adapters of rank 16 on every projection of Llama 3 8B: 41.9M parameters in 448 leaves."""
    matrices = _projections(4096, 1024, 14336) * 32
    return [shape for rows, columns in matrices for shape in ((rows, 16), (16, columns))]


def adapters(count: int) -> Shapes:
    """Leaves of 61 shapes in turn, chosen so that no two launches or trees share a kernel."""
    return [(64 * (1 + i % 61) + count, 16) for i in range(count)]


def one_leaf() -> Shapes:
    """268M parameters in one leaf, where optax is at the floor already."""
    return [(16384, 16384)]


def seeds() -> Shapes:
    """64 members, each a perceptron 256 wide with three hidden layers: 9.7M parameters in all."""
    sides = itertools.pairwise((64, 256, 256, 256, 10))
    return [(64, *shape) for m, n in sides for shape in ((m, n), (n,))]


def mlp() -> Shapes:
    """A perceptron of 10K parameters, which is quick enough to try the benchmark on a CPU."""
    return [(64, 80), (80,), (80, 56), (56,), (56, 10), (10,)]


def deep_perceptron() -> Shapes:
    """A physics-informed network: 256 wide, with seven hidden layers. 396K parameters."""
    sides = itertools.pairwise((2, *[256] * 7, 1))
    return [shape for m, n in sides for shape in ((m, n), (n,))]
