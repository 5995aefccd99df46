"""The program around an equation, as it is read from JAX's stack, and a JAX where that fails."""

import warnings

import jax
import pytest
from jax import lax
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused.fusion.lowering import arrivals, auto_sharding, donation
from jaxfused.internals import surroundings
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.marks import around_the_mark, mark
from tests.support.meshes import line
from tests.support.optimizers import clip_adamw
from tests.support.planning import array

PARAMS, GRADIENTS = ref.problem([(8, 7), (304,)], steps=2)


def test_the_self_check_passes():
    assert surroundings.can_be_read()


@pytest.mark.parametrize("option", ["jax_debug_nans", "jax_disable_jit"])
def test_the_self_check_passes_while_a_user_debugs(option):
    surroundings.can_be_read.cache_clear()
    jax.config.update(option, True)  # For the process, since the check leaves a thread's settings.
    try:
        assert surroundings.can_be_read()
    finally:
        jax.config.update(option, False)
        surroundings.can_be_read.cache_clear()


def test_levels_lead_from_the_program_through_jit_scan_and_cond_to_the_equation():
    def body(x, _):
        return lax.cond(x[0] > 0, lambda x: lax.exp(*mark(lax.sin(x))), lax.neg, x), None

    def program(x):
        return lax.cos(jax.jit(lambda x: lax.scan(body, x, length=3)[0])(x))

    levels = around_the_mark(jax.jit(program), array(4)).levels
    names = [level.eqn.primitive.name for level in levels]
    # JAX lowers a `scan` as a `while`, with calls of its own around the body.
    assert names[:3] == ["jit", "scan", "while"] and names[-2:] == ["cond", "mark"]
    assert all(any(eqn is level.eqn for eqn in level.jaxpr.eqns) for level in levels)
    assert [[eqn.primitive.name for eqn in levels[i].later] for i in (0, -1)] == [["cos"], ["exp"]]


@pytest.mark.parametrize(
    ("donate", "aliases"), [((), {}), ((0,), {1: 0}), ((1, 2), {0: 2, 2: 1})], ids=str
)
@pytest.mark.parametrize("has_token", [False, True])
def test_donation_is_that_of_the_whole_program(donate, aliases, has_token):
    def program(a, b, c):
        if has_token:  # It comes before the module's other arguments and results.
            jax.debug.print("{}", a, ordered=True)
        a, b, c = lax.scan(lambda xs, _: (jax.jit(mark)(*xs), None), [a, b, c], length=2)[0]
        return c, a, b

    found = around_the_mark(jax.jit(program, donate_argnums=donate), array(2), array(3), array(4))
    assert (found.donated, found.aliases) == (set(donate), aliases)


def test_arguments_are_numbered_without_those_that_jax_has_dropped():
    program = jax.jit(lambda unused, x: mark(x), donate_argnums=1)
    found = around_the_mark(program, array(2), array(3))
    assert (found.donated, found.aliases) == ({0}, {0: 0})


def test_shardings_are_those_of_the_programs_arguments_and_results():
    rows, columns, whole = (NamedSharding(line(), spec) for spec in (P("x"), P(None, "x"), P()))
    program = jax.jit(lambda x, y: mark(x + y), in_shardings=(rows, whole), out_shardings=[columns])
    found = around_the_mark(program, array(8, 8), array(8, 8))
    assert [x.spec for x in found.argument_shardings] == [rows.spec, whole.spec]
    assert [x.spec for x in found.result_shardings] == [columns.spec]


@pytest.fixture(params=["a function is gone", "a frame has another name"])
def another_jax(request, monkeypatch):
    if request.param == "a function is gone":
        monkeypatch.delattr(mlir, "jaxpr_subcomp")
    else:
        renamed = mlir.lower_jaxpr_to_module.__code__.replace(co_name="make_module")
        monkeypatch.setattr(mlir.lower_jaxpr_to_module, "__code__", renamed)
    surroundings.can_be_read.cache_clear()
    yield
    surroundings.can_be_read.cache_clear()


def test_if_the_self_check_fails_steps_take_xla_after_one_warning(emulated, another_jax):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        updated = emulated.train(clip_adamw(), PARAMS, GRADIENTS, launches=0)
        fused = emulated.train(jaxfused.fuse(clip_adamw()), PARAMS, GRADIENTS, launches=0)
    assert [w.category for w in caught] == [jaxfused.NotFusedWarning]
    assert "cannot read the program around a step" in str(caught[0].message)
    assert ["cannot be read on this JAX" in note for note in emulated.not_fused] == [True]
    expected = ref.with_optax(ref.optax_clip_adamw(), PARAMS, GRADIENTS)
    ref.assert_close((updated, fused), (expected, expected))


def test_if_the_self_check_fails_forced_kernels_raise(emulated, another_jax):
    with (
        pytest.warns(jaxfused.NotFusedWarning, match="cannot read the program"),
        pytest.raises(ValueError, match=r"implementation='pallas'.*cannot be read on this JAX"),
    ):
        emulated.train(clip_adamw("pallas"), PARAMS, GRADIENTS)


@pytest.mark.parametrize("error", [TypeError, AttributeError])
@pytest.mark.parametrize(
    ("module", "name"),
    [(donation, "Donation"), (arrivals, "Arrival"), (auto_sharding, "UnionFind")],
    ids=["donation", "arrivals", "auto_sharding"],
)
def test_a_fault_in_our_own_pass_is_not_blamed_on_jax(emulated, monkeypatch, module, name, error):
    def faulty(*_):
        raise error("a fault of our own")

    monkeypatch.setattr(module, name, faulty)
    tx, params = clip_adamw(), jax.device_put(PARAMS, NamedSharding(line(), P("x")))
    with pytest.raises(error, match="a fault of our own"):
        jax.jit(optax_step(tx)).lower(params, tx.init(params), params)
