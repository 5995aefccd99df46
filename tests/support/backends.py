"""Runs a function on one backend, and checks that the kernels really were what ran."""

import dataclasses

import jax
import optax
from jax.extend import core

import jaxfused
from jaxfused.fusion import report
from jaxfused.internals import jaxprs
from tests.support import compile_only, hlo


@dataclasses.dataclass
class Backend:
    name: str
    # Of the function that was compiled last:
    launches: tuple = ()
    not_fused: tuple = ()
    products: int = 0
    _gpu_text: object = str  # Gives its HLO with the real kernels.

    @property
    def planned(self):
        return self.name in ("emulated", "gpu")

    @property
    def implementation(self):
        return "pallas" if self.planned else "xla"

    @property
    def copied_arrays(self):
        """Around the real kernels. The `jnp` executor aliases nothing, so they are compiled."""
        return hlo.copied_arrays(self._gpu_text())

    def _compile_for_hopper(self, fn, types, **options):
        if not compile_only.is_available():
            return ""
        lowered = lower_for_cuda(jax.jit(_not_emulated(fn), **options), *types)
        text = compile_only.compile_lowered("sm_90", lowered)
        assert hlo.kernels(text) == len(self.launches)
        return text

    def compile(self, fn, *args, launches=None, donate=(), **options):
        """`launches` is the number that a planned backend must make; by default at least one."""
        options["donate_argnums"] = donate
        lowered = jax.jit(lambda *args: fn(*args), **options).lower(*args)
        found = report.read(lowered.compiler_ir())
        self.launches, self.not_fused = found.launches, found.not_fused
        self.products = found.symmetric_products
        if self.planned:
            assert self.launches if launches is None else len(self.launches) == launches
        compiled = lowered.compile()
        text = compiled.as_text()
        assert hlo.kernels(text) == (len(self.launches) + self.products) * (self.name == "gpu")
        if self.name == "gpu":
            self._gpu_text = lambda: text
        elif self.name == "emulated":
            types = jax.tree.map(_type_of, args)
            self._gpu_text = lambda: self._compile_for_hopper(fn, types, **options)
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


def _not_emulated(fn):
    """It changes the jaxpr, since an inner `jit` would not be traced again."""

    def change(eqn):
        route = eqn.params.get("route")
        return {"route": dataclasses.replace(route, emulate=False)} if route else {}

    def run(*args):
        jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(*args)
        real = core.jaxpr_as_fun(jaxprs.map_params(jaxpr, change))
        return jax.tree.unflatten(jax.tree.structure(results), real(*jax.tree.leaves(args)))

    return run


def _type_of(x):
    """What is left of an argument once it has been donated."""
    if not isinstance(x, jax.Array):
        return x
    where = x.sharding if x.committed else None
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type, sharding=where)


def optax_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def by_step(tx, **options):
    return lambda params, state, grads: jaxfused.step(tx, grads, state, params, **options)


def first_step(tx):
    return lambda params, grads: optax_step(tx)(params, tx.init(params), grads)


def lower_for_cuda(jitted, *args):
    return jitted.trace(*args).lower(lowering_platforms=("cuda",))


def kernel_aliases(lowered):
    """For each call of a Mosaic GPU kernel in the program's text: its number of aliased buffers."""
    calls = [line for line in lowered.as_text().splitlines() if "custom_call @mosaic_gpu" in line]
    return [line.count("#stablehlo.output_operand_alias") for line in calls]
