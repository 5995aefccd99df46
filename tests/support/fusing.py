"""Checks `fuse_fn` of a function against `jit` of it."""

import functools

import jax

import jaxfused
from tests.support.references import assert_close, types


def check(backend, fn, *args, implementation=None, **options):
    expected = jax.jit(fn)(*args)  # First, since the fused run may donate its arguments.
    got = backend.run(jaxfused.fuse_fn(fn, implementation=implementation), *args, **options)
    assert_close(got, expected)
    assert types(got) == types(expected)


check_forced = functools.partial(check, implementation="pallas")
