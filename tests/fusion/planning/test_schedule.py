"""The stage in which each output is made."""

import jax.numpy as jnp
import pytest
from jax import lax

import jaxfused
from jaxfused.fusion.planning.schedule import schedule
from tests.support.planning import array, classified, plan_of_step

X = array(8)


def stages(fn, *args, donated=(), aliases=None):
    """For each stage XLA's nodes, and then its sinks. A result is given by its number."""
    graph = classified(fn, *args)
    pairs = {graph.outputs[o]: graph.inputs[i] for o, i in (aliases or {}).items()}
    numbers = {value: i for i, value in enumerate(graph.outputs)}
    return [
        [node.name for node in nodes]
        + [sink.total.name if sink.total else numbers.get(sink.value, "store") for sink in sinks]
        for nodes, sinks in schedule(graph, [graph.inputs[i] for i in donated], pairs)
    ]


def test_elementwise_work_is_one_stage():
    assert stages(lambda x, y: (lax.sin(x) + y, x * y), X, X) == [[0, 1]]


def test_each_reduction_that_arrays_wait_for_starts_a_stage():
    def fn(x):
        scaled = x / jnp.sum(x)
        return scaled - jnp.max(scaled)

    assert stages(fn, X) == [["reduce_sum"], ["reduce_max"], [0]]


def test_independent_reductions_share_a_stage():
    def fn(x, y):
        return x / jnp.sum(x), y / jnp.max(y)

    assert stages(fn, X, X) == [["reduce_sum", "reduce_max"], [0, 1]]


def test_what_xla_reads_is_stored_a_stage_earlier():
    assert stages(lambda x: lax.cos(lax.cumsum(lax.sin(x))), X) == [["store"], ["cumsum", 0]]


def test_an_output_is_delayed_to_the_pass_that_loads_its_inputs():
    def fn(p, average, g):
        return p - g / jnp.sum(g), average + p, g * 2

    assert stages(fn, X, X, X) == [["reduce_sum", 2], [0, 1]]


def test_so_is_a_reduction_that_is_only_logged():
    def fn(p, g):
        return p - g / jnp.sum(g), jnp.max(p)

    assert stages(fn, X, X) == [["reduce_sum"], [0, "reduce_max"]]


@pytest.mark.parametrize(
    ("aliases", "expected"),
    [({}, [["reduce_sum", 1], [0]]), ({1: 1}, [["reduce_sum"], [0, 1]])],
    ids=["a fresh buffer", "in place"],
)
def test_an_in_place_write_waits_for_the_last_read_of_its_buffer(aliases, expected):
    def fn(p, last, g):
        return p - last / jnp.sum(g), g * 2

    assert stages(fn, X, X, X, donated=aliases.values(), aliases=aliases) == expected


@pytest.mark.parametrize(
    ("donated", "stage"), [((), 0), ((0,), 1), ((0, 1), 0)], ids=["none", "late", "both"]
)
def test_without_an_alias_a_write_waits_for_the_first_operand_that_it_can_take(donated, stage):
    def fn(m, g):
        return m + g, m / jnp.sum(g)

    assert [0 in sinks for sinks in stages(fn, X, X, donated=donated)].index(True) == stage


def stored_by_lamb(dtype):
    made = plan_of_step(jaxfused.lamb(0.1, weight_decay=0.1), array(8, dtype=dtype))
    names = dict(zip(made.graph.outputs, ["params", "count", "mu", "nu"], strict=True))
    return [{names[value] for (value,) in launch.stores} for launch in made.launches]


def test_lamb_writes_16_bit_moments_in_the_second_stage():
    """That stage needs them unrounded, so it reads the old ones again."""
    assert stored_by_lamb("bfloat16") == [set(), {"params", "mu", "nu"}]


def test_lamb_writes_float32_moments_in_the_first_stage():
    """The second then loads them in place of the old ones and the gradient: 40 bytes, not 44."""
    assert stored_by_lamb("float32") == [{"mu", "nu"}, {"params"}]
