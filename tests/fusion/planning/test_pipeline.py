import optax
import pytest

import jaxfused
from jaxfused.fusion.matrices import rounds
from jaxfused.fusion.planning import cuts, pipeline
from tests.support.planning import array, plan_of_step

PARAMS = [array(16, 16)] * 6 + [array(9)]


@pytest.fixture(autouse=True)
def _two_matrices_a_batch(monkeypatch):
    monkeypatch.setattr(rounds, "_AT_ONCE_BYTES", 2 * 4 * 16 * 16)
    monkeypatch.setattr(cuts, "MOST_WAITING_BYTES", 1)


def units(stages):
    return [x for stage in stages for x in (*stage.nodes, *stage.launches)]


@pytest.mark.parametrize(
    ("wrap", "batch"),
    [
        (lambda tx: tx, "MLLML"),
        (jaxfused.skip_nonfinite, "MLLML"),
        (lambda tx: optax.chain(jaxfused.clip_by_global_norm(1.0), tx), "LMLLML"),
    ],
    ids=["plain", "guard", "clip"],
)
def test_a_batch_of_soap_is_finished_before_the_next(wrap, batch):
    plan = plan_of_step(wrap(jaxfused.soap()), PARAMS)
    stages = pipeline.stages(plan)
    assert sorted(map(id, units(stages))) == sorted(map(id, units(plan.stages)))
    letters = (
        "|" * bool(x.tied)
        + "M" * sum(y.name == "jaxfused_matrices" for y in x.nodes)
        + "L" * len(x.launches)
        for x in stages
    )
    assert "".join(letters).endswith("|".join([batch] * 3))
    # The next gradient, beside a new statistic and a new parameter.
    assert [len(x.tied) for x in stages if x.tied] == [3, 3]


def test_batches_that_are_worked_on_once_keep_their_stages():
    plan = plan_of_step(jaxfused.muon(0.1), PARAMS * 2)
    assert pipeline.stages(plan) is plan.stages
