import json
import runpy

import pytest

from jaxfused.bench.cases import CASES
from tests.support.pages import ROOT

FIGURES = runpy.run_path(str(ROOT / "docs" / "figures.py"))


def case(**medians):
    results = {who: {"median_ms": x, "min_ms": 0.9 * x, "max_ms": x} for who, x in medians.items()}
    return {"contestants": results}


@pytest.mark.parametrize("page", FIGURES["PAGES"], ids=lambda page: page.name)
def test_the_docs_show_the_saved_results(page):
    text = page.read_text()
    assert FIGURES["filled"](text, FIGURES["saved"]()) == text


def test_a_table_is_replaced_and_every_loss_is_listed():
    cases = {
        "won": case(optax=4, jaxfused=2) | {"floor_ms": 1.5},
        "even": case(optax=2, jaxfused=2.01),
        "lost": case(optax=4, torch=1, jaxfused=2),
    }
    assert FIGURES["filled"]("<!-- speed won -->\n| old |\n\n<!-- lost -->\n", {"h200": cases}) == (
        "<!-- speed won -->\n"
        "| Case | optax | jaxfused | Floor | Share of the floor | Against optax |\n"
        "|---|--:|--:|--:|--:|--:|\n"
        "| `won` | 4.000 (10%) | 2.000 (10%) | 1.500 | 75.0% | 2.00x |\n\n"
        "<!-- lost -->\n"
        "| Case | optax | torch | jaxfused |\n"
        "|---|--:|--:|--:|\n"
        "| `lost` | 4.000 (10%) | 1.000 (10%) | 2.000 (10%) |\n"
    )


def test_each_set_up_of_optax_has_a_column_and_can_win():
    cases = {"small": case(optax=8, flatten=1, jaxfused=2), "large": case(optax=3, jaxfused=2)}
    page = FIGURES["filled"]("<!-- speed small large -->\n<!-- lost -->\n", {"h200": cases})
    assert [x for x in page.replace(" (10%)", "").splitlines() if x.startswith("| ")] == [
        "| Case | optax | flatten | jaxfused | Against optax | Against its best |",
        "| `small` | 8.000 | 1.000 | 2.000 | 4.00x | 0.50x |",
        "| `large` | 3.000 |  | 2.000 | 1.50x | 1.50x |",
        "| Case | optax | flatten | jaxfused |",
        "| `small` | 8.000 | 1.000 | 2.000 |",
    ]


def test_the_short_table_keeps_optaxs_best():
    concurrent = {"flatten-concurrent": 5}
    cases = {"small": case(optax=8, flatten=3, jaxfused=2, **concurrent) | {"floor_ms": 1}}
    page = FIGURES["filled"]("<!-- headline small -->\n", {"h200": cases})
    assert page.replace(" (10%)", "").splitlines()[3::4] == [
        "| `small` | 8.000 | 3.000 | 2.000 | 50.0% | 1.50x |",
    ]


def test_a_table_of_another_card_hides_a_narrow_range():
    steady = case(optax=4, jaxfused=2)
    steady["contestants"]["optax"]["min_ms"] = 3.96
    cards = {"h200": {"gpt2": case(optax=1, jaxfused=1)}, "h100": {"gpt2": steady}}
    page = FIGURES["filled"]("<!-- h100/speed gpt2 -->\n", cards)
    assert page.endswith("| `gpt2` | 4.000 | 2.000 (10%) | 2.00x |\n")


def test_the_tables_of_the_backward_pass_are_filled_from_three_files(tmp_path):
    trained = {"layers": 3, "parameters": 2e9, "stored_bytes": 8e9, "temporary_bytes": 1e9}
    reports = {
        "cases": {"step": case(optax=1, fuse_fn=2, in_backward=3)},
        "in_backward_bytes": {"scanned, sgd": {"optax": 4e9, "in_backward": 5e8}},
        "largest": {"jaxfused": trained | {"step_s": 1.5, "losses": [9, 8, 7]}},
    }
    for key, report in reports.items():
        (tmp_path / f"{key}.json").write_text(json.dumps({key: report}))
    cards = {"h200": FIGURES["load"](tmp_path)}
    page = "<!-- backward_speed step -->\n<!-- backward_memory -->\n<!-- largest -->\n"
    assert FIGURES["filled"](page, cards).splitlines()[3::4] == [
        "| `step` | 1.000 (10%) | 2.000 (10%) | 3.000 (10%) | 1.500x |",
        "| scanned, sgd | 4,000 MB | 500 MB |",
        "| `jaxfused` | 3 | 2.0B | 8.0 GB | 1.0 GB | 1.50 s | 9.00 to 7.00 |",
    ]
    (lost,) = FIGURES["lost"](cards["h200"], [])
    assert (lost["Case"], lost["jaxfused"]) == ("`step`", "2.000 (10%)")
    with pytest.raises(ValueError, match=r"optax has no largest model.*no memory"):
        list(FIGURES["largest"]({"largest": {"optax": {"error": "no memory"}}}, []))


def test_every_case_of_the_benchmark_has_its_figure():
    pages = "".join(page.read_text() for page in FIGURES["PAGES"])
    assert [name for name in CASES if f"\n| `{name}` | " not in pages] == []


def test_a_case_in_two_files_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps({"cases": {"gpt2": {}}}))
    with pytest.raises(ValueError, match=r"b\.json has gpt2 again"):
        FIGURES["load"](tmp_path)
