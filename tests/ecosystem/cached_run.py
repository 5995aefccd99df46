"""A run with a persistent cache: `python -m tests.ecosystem.cached_run FOLDER BACKEND RATE...`.

It checks each mode's step at each learning rate, and prints as JSON which came from the cache.
"""

import contextlib
import json
import sys
import threading

import jax

from jaxfused.fusion.route import emulate_kernels
from tests.support import references as ref
from tests.support.backends import Backend
from tests.support.meshes import MODES, clip_adamw_in


def main(folder, kind, *rates):
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    devices = jax.devices("cpu") if kind == "emulated" else jax.devices("cuda")[:1]
    events, hits = [], {}
    jax.monitoring.register_event_listener(
        lambda name, **_: events.append((name, threading.get_ident()))
    )
    hit = "/jax/compilation_cache/cache_hits", threading.get_ident()  # Not a lone kernel's.
    params, (grads,) = ref.problem([(8, 6), (8, 300)], steps=1)
    for rate in map(float, rates):
        expected = ref.with_optax(ref.optax_clip_adamw(rate), params, [grads])
        for mode in MODES:
            step, args, options, whole = clip_adamw_in(mode, devices, params, grads, rate)
            events.clear()
            with emulate_kernels() if kind == "emulated" else contextlib.nullcontext():
                compiled = Backend(kind).compile(step, *args, launches=2, **options)
            hits.setdefault(mode, []).append(hit in events)
            ref.assert_close(whole(compiled(*args)), expected)
    print(json.dumps(hits))


if __name__ == "__main__":
    main(*sys.argv[1:])
