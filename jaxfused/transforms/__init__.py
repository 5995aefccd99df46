"""The transformations. Each file has whole optimizers: signature, docstring and maths in `jnp`."""
