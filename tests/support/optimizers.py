import inspect

import jax
import optax

import jaxfused

OPTIMIZERS = [
    name
    for name, x in vars(jaxfused).items()
    if inspect.isfunction(x) and "learning_rate" in inspect.signature(x).parameters
]


def clip_adamw(implementation=None, rate=0.1, **options):
    return optax.chain(
        jaxfused.clip_by_global_norm(1.0, implementation=implementation),
        jaxfused.adamw(rate, implementation=implementation, **options),
    )


def matrices(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)
