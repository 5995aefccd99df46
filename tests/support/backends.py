"""Runs a function on one backend, and checks that the kernels really were what ran."""

import dataclasses

import jax
import optax

from jaxfused.fusion import report
from tests.support import hlo


@dataclasses.dataclass
class Backend:
    name: str
    # Of the function that was compiled last:
    launches: tuple = ()
    not_fused: tuple = ()
    products: int = 0
    copied_arrays: int = 0  # Around real kernels; the `jnp` executor aliases nothing.

    @property
    def planned(self):
        return self.name in ("emulated", "gpu")

    @property
    def implementation(self):
        return "pallas" if self.planned else "xla"

    def compile(self, fn, *args, launches=None, donate=(), **options):
        """`launches` is the number that a planned backend must make; by default at least one."""
        lowered = jax.jit(lambda *args: fn(*args), donate_argnums=donate, **options).lower(*args)
        found = report.read(lowered.compiler_ir())
        self.launches, self.not_fused = found.launches, found.not_fused
        self.products = found.symmetric_products
        if self.planned:
            assert self.launches if launches is None else len(self.launches) == launches
        compiled = lowered.compile()
        text = compiled.as_text()
        assert hlo.kernels(text) == (len(self.launches) + self.products) * (self.name == "gpu")
        if self.name == "gpu":
            self.copied_arrays = hlo.copied_arrays(text)
        return compiled

    def run(self, fn, *args, **options):
        return self.compile(fn, *args, **options)(*args)

    def train(self, tx, params, gradients, **options):
        """The parameters and state after an unchanged optax step for each tree of gradients."""
        params = jax.tree.map(jax.numpy.array, params)
        state = jax.tree.map(jax.numpy.copy, tx.init(params))  # It may hold the parameters.
        step = self.compile(optax_step(tx), params, state, gradients[0], donate=(0, 1), **options)
        for grads in gradients:
            params, state = step(params, state, grads)
        return params, state


def optax_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def first_step(tx):
    return lambda params, grads: optax_step(tx)(params, tx.init(params), grads)


def lower_for_cuda(jitted, *args):
    return jitted.trace(*args).lower(lowering_platforms=("cuda",))


def kernel_aliases(lowered):
    """For each call of a Mosaic GPU kernel in the program's text: its number of aliased buffers."""
    calls = [line for line in lowered.as_text().splitlines() if "custom_call @mosaic_gpu" in line]
    return [line.count("#stablehlo.output_operand_alias") for line in calls]
