"""Runs optax's own tests, from the installed package, with our functions in place of theirs.

`python -m tests.optax_suite [pytest's options]` starts pytest with this module as a plugin.
"""

import contextlib
import functools
import gc
import os
import pathlib
import re
import sys
import unittest

import jax
import optax
import pytest

import jaxfused
from jaxfused.fusion.route import emulate_kernels

PACKAGE = pathlib.Path(optax.__file__).parent
THEIRS = vars(optax.contrib) | vars(optax)
OURS = {name: getattr(jaxfused, name) for name in jaxfused.__all__ if name in THEIRS}
OURS |= {f"n{name}": functools.partial(OURS[name], nesterov=True) for name in ("adam", "adamw")}

# The cases that must fail, as patterns for their descriptions, and why.
DIFFERENCES = {
    r"test_explicit_dtype\(params_dtype='complex64', state_dtype='b?float": (
        "A complex leaf keeps complex state, where a real dtype would drop its imaginary part."
    ),
    r"test_eps(_root)?_underflow_raises_adam\(": (
        "float16 leaves have float32 state and arithmetic, so a small `eps` does not underflow."
    ),
}


def modules():
    """optax's test files that mention one of our names, as an attribute or a string."""
    mention = re.compile(rf"""[.'"]({"|".join(OURS)})\b""")
    return [str(x) for x in sorted(PACKAGE.rglob("*_test.py")) if mention.search(x.read_text())]


def pytest_configure():
    if optax.__version__ == "0.2.8":  # Some need scikit-learn, and some fail with optax itself.
        raise pytest.UsageError("optax's tests need optax 0.2.9 or later.")
    gc.set_threshold(200_000)  # As in `conftest.py`, which this run leaves out.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    # The tests reach the functions through optax's private modules as well.
    originals = [(THEIRS[name], ours) for name, ours in OURS.items()]
    for module in [x for name, x in sys.modules.items() if name.split(".")[0] == "optax"]:
        for name, value in list(vars(module).items()):
            for theirs, ours in originals:
                if value is theirs:
                    setattr(module, name, ours)


def description(item):
    """The test's name with its parameters, which absl puts in the docstring."""
    return item.obj.__doc__ or item.name


def is_for_another_optimizer(item):
    named = re.search(r"\bopt_name='(\w+)'", description(item))
    return named is not None and named[1] not in (*OURS, "sgd_mom")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[x for x in items if is_for_another_optimizer(x)])
    items[:] = [x for x in items if not is_for_another_optimizer(x)]
    for item in items:
        for pattern, reason in DIFFERENCES.items():
            if re.match(pattern, description(item)):
                # Strict, so the run also fails if our functions are not the ones in use.
                item.add_marker(
                    pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
                )


@pytest.fixture(autouse=True)
def _planned_route(monkeypatch):
    # A failed subtest must be its test's failure for `xfail` to judge it.
    monkeypatch.setattr(unittest.TestCase, "subTest", lambda *_, **__: contextlib.nullcontext())
    with emulate_kernels():
        yield


if __name__ == "__main__":
    # optax's tests are not written for our strict promotion and warnings as errors.
    isolated = ["-c", os.devnull, "--noconftest", "--rootdir", str(PACKAGE), "--disable-warnings"]
    plugins = ["-p", "tests.optax_suite", "-p", "no:cacheprovider", "--import-mode=importlib"]
    sys.exit(pytest.main([*isolated, *plugins, *sys.argv[1:], *modules()]))
