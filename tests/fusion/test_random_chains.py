"""Random trees and random chains of links, through all three phases."""

import hypothesis
import hypothesis.strategies as st
import jax
import optax

import jaxfused
from jaxfused.fusion.planning import plan
from tests.support import references as ref
from tests.support.backends import by_step
from tests.support.optimizers import clip_adamw

SHAPE = st.sampled_from([(), (0,), (1,), (3,), (127,), (1025,), (5, 7), (2, 1, 9), (17000,)])
SHAPES = st.lists(SHAPE, max_size=4).map(lambda shapes: [(6, 4), *shapes])

# Each makes a link from jaxfused or from optax.
LINKS = {
    "clip": lambda library: library.clip_by_global_norm(0.7),
    "adam": lambda library: library.scale_by_adam(b2=0.9, eps=1e-3),
    "adamw": lambda library: library.adamw(optax.linear_schedule(0.1, 0.01, 3), b2=0.9, eps=1e-3),
    "optax's clip": lambda _: optax.clip_by_global_norm(0.5),
    "clamp": lambda _: optax.clip(0.3),
    "decay": lambda _: optax.add_decayed_weights(0.1),
    "trust ratio": lambda _: optax.scale_by_trust_ratio(),
    "momentum": lambda _: optax.trace(0.5),
    "axis": lambda _: optax.centralize(),
    "ema": lambda _: optax.ema(0.5),
}
CHAINS = st.lists(st.sampled_from(list(LINKS)), min_size=1, max_size=4)


def chain(library, names):
    return optax.chain(*(LINKS[name](library) for name in names), optax.scale(-0.1))


@hypothesis.given(SHAPES, CHAINS)
def test_a_random_chain_has_optaxs_numbers(kernels, standard_promotion, shapes, names):
    params, gradients = ref.problem(shapes)
    got = kernels.train(
        jaxfused.fuse(chain(jaxfused, names), implementation="pallas"), params, gradients
    )
    ref.assert_close(got, ref.with_optax(chain(optax, names), params, gradients), 2e-4)


@hypothesis.given(st.data(), SHAPES, st.booleans())
def test_a_random_tree_of_mixed_dtypes_matches_numpy(kernels, data, shapes, float32_grads):
    dtypes = [data.draw(st.sampled_from(["float32", "bfloat16", "float16"])) for _ in shapes]
    params, gradients = ref.problem(shapes, dtypes, grad_dtype="float32" if float32_grads else None)
    new, _ = kernels.train(clip_adamw("pallas", rate=0.2), params, gradients)
    ref.assert_close(new, ref.numpy_adamw(params, gradients, 0.2, 1.0)[0])
    assert ref.types(new) == ref.types(params)


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    SHAPES, CHAINS, st.sampled_from(["float32", "bfloat16"]), st.randoms(use_true_random=False)
)
def test_a_buffer_is_overwritten_only_by_its_last_reader(shapes, names, dtype, random):
    params, tx = ref.draw(shapes, dtype), chain(jaxfused, names)
    with jax.numpy_dtype_promotion("standard"):
        jaxpr = jax.make_jaxpr(by_step(tx))(params, tx.init(params), params)
    free = frozenset(i for i in range(len(jaxpr.in_avals)) if random.random() < 0.8)
    made = plan.make(jaxpr, plan.Donation(free, {}))
    gone = set()
    for stage in made.stages:
        assert gone.isdisjoint(v for n in stage.nodes for v in n.inputs)
        for launch in stage.launches:
            for leaf in zip(*launch.arrays, strict=True):
                assert gone.isdisjoint(leaf)
                written = [
                    leaf[s.overwrites] for s in launch.program.stores if s.overwrites is not None
                ]
                assert len(set(written)) == len(written)
                gone.update(written)
    assert gone.isdisjoint(made.graph.outputs)
    assert gone.isdisjoint(v for i, v in enumerate(made.graph.inputs) if i not in free)
