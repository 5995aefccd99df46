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
    assert "<!-- speed" in text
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


def test_a_table_of_another_card_hides_a_narrow_range():
    steady = case(optax=4, jaxfused=2)
    steady["contestants"]["optax"]["min_ms"] = 3.96
    cards = {"h200": {"gpt2": case(optax=1, jaxfused=1)}, "h100": {"gpt2": steady}}
    page = FIGURES["filled"]("<!-- h100/speed gpt2 -->\n", cards)
    assert page.endswith("| `gpt2` | 4.000 | 2.000 (10%) | 2.00x |\n")


def test_every_case_of_the_benchmark_has_its_figure():
    page = FIGURES["PAGES"][0].read_text()
    assert [name for name in CASES if f"\n| `{name}` | " not in page] == []


def test_a_case_in_two_files_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps({"cases": {"gpt2": {}}}))
    with pytest.raises(ValueError, match=r"b\.json has gpt2 again"):
        FIGURES["load"](tmp_path)
