"""One of two processes that train together: `python two_processes.py PORT RANK FOLDER`."""

import functools
import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import jaxfused
from jaxfused.fusion.route import emulate_kernels


def main(port, rank, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # JAX has no option for this. Gloo would listen on whatever the host's name resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=100,
    )
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    params, *gradients = (
        jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("x")), x.__getitem__)
        for x in np.load(f"{folder}/inputs.npy")
    )
    tx = jaxfused.skip_nonfinite(
        optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.adamw(0.1)),
        implementation="pallas",
    )

    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(tx.init)(params)
    for grads in gradients:
        params, state = step(params, state, grads)
    np.savez(
        f"{folder}/{rank}.npz",
        rows=np.concatenate([shard.data for shard in params.addressable_shards]),
        skipped=state.skipped.addressable_data(0),
        norm=state.grad_norm.addressable_data(0),
    )
    jax.distributed.shutdown()


if __name__ == "__main__":
    with emulate_kernels():
        main(*sys.argv[1:])
