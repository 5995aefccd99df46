"""The samples in the README, under docs/ and in docstrings. A new page is picked up by itself."""

import doctest
import importlib.util
import re
import shlex
import tomllib

import jax
import jax.numpy as jnp
import pytest

from tests.support import references as ref
from tests.support.pages import PAGES, ROOT, run_samples, samples

pytestmark = pytest.mark.usefixtures("standard_promotion")


def each_page_with(language):
    pages = [page for page in PAGES if language in dict(samples(page))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_no_kind_of_sample_that_the_tests_would_miss(page):
    assert set(dict(samples(page))) <= {"python", "text", "sh", "mermaid"}
    assert 2 * len(samples(page)) == len(re.findall("```|~~~", page.read_text()))


@each_page_with("python")
def test_a_pages_code_runs_and_prints_what_the_page_shows(page):
    _, outputs = run_samples(page)
    for shown, printed in outputs:
        assert shown in printed


def test_the_readmes_step_has_optaxs_numbers():
    names, _ = run_samples(ROOT / "README.md")
    params, (grads,) = ref.problem([(3, 5), (5,)], steps=1)
    expected = ref.with_optax(ref.optax_clip_adamw(3e-4), params, [grads])
    state = names["tx"].init(params)
    ref.assert_close(
        names["apply_gradients"](jax.tree.map(jnp.copy, params), state, grads), expected
    )


@each_page_with("sh")
def test_a_pages_commands_name_things_that_exist(page):
    """They install, or take minutes. Other tests and `make test-package` run small versions."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    script = "".join(sample for language, sample in samples(page) if language == "sh")
    for line in script.splitlines():
        match shlex.split(line, comments=True):
            case ["make", target, *_]:
                assert target in targets
            case ["python", "-m", module, *_]:
                assert importlib.util.find_spec(module)
            case ["python", path, *_] if path.endswith(".py"):
                assert (ROOT / path).is_file()
            case ["pip", "install", *_]:
                assert set(re.findall(r"[\[,](\w+)(?=[],])", line)) <= set(extras)


def test_every_example_in_a_docstring_is_a_doctest_that_pytest_collects():
    for path in (*ROOT.glob("jaxfused/**/*.py"), *ROOT.glob("examples/*.py")):
        if prompts := len(re.findall(r"^\s*>>> ", path.read_text(), re.MULTILINE)):
            parts = path.relative_to(ROOT).with_suffix("").parts
            assert parts[0] == "jaxfused" and parts[-1] != "__main__", path
            found = doctest.DocTestFinder().find(importlib.import_module(".".join(parts)))
            assert sum(len(test.examples) for test in found) == prompts, path
