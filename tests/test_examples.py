"""The demo, the notebook and the code in the docs."""

import json
import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parents[1]

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture(scope="module")
def demo():
    return runpy.run_path(str(ROOT / "examples" / "train_gpt.py"))["main"]


def test_the_demo_learns_as_optax_does(demo, capsys):
    demo(["--size", "small", "--steps", "25"])
    lines = capsys.readouterr().out.splitlines()
    assert any("3 x float32, in place" in line for line in lines)
    theirs, ours = ([float(x) for x in line.split()[1:4]] for line in lines[-2:])
    assert ours == pytest.approx(theirs, abs=0.005)
    assert ours[1] < ours[0] - 0.5


def test_the_demo_names_a_file_that_it_cannot_use(demo, capsys, tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    for name, message in ("missing.txt", "cannot read"), ("short.txt", "has 9 bytes"):
        with pytest.raises(SystemExit):
            demo(["--text", str(tmp_path / name)])
        assert message in capsys.readouterr().err


def test_the_notebook_runs():
    cells = json.loads((ROOT / "notebooks" / "quick_start.ipynb").read_text())["cells"]
    names = {}
    exec("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"), names)
    assert names["loss"](names["params"]) < 1e-3


def samples(page):
    return re.findall(r"```(python|text)\n(.*?)```", page.read_text(), re.DOTALL)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if samples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_the_page_shows(page, capsys):
    names = {}
    for language, sample in samples(page):
        if language == "python":
            exec(sample, names)
        else:
            assert sample in capsys.readouterr().out
