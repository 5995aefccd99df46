import jax
import pytest

_COMPILATION = "/jax/core/compile/backend_compile_duration"


@pytest.fixture(autouse=True)
def _compiles_nothing():
    """A test that runs no program can fail only because of a pass, and takes milliseconds."""
    compiled = []

    def listen(event, duration_s, **details):
        if event == _COMPILATION:
            compiled.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled, (
        f"A planning test compiled {compiled}. Use `tests.support.planning.array` in place of real "
        "arrays, or move the test to `tests/fusion/lowering`."
    )
