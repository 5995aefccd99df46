"""The kernels, each beside a reference in `jnp`, and the checks of whether they can run.

Each `kernel` module imports Mosaic GPU, so it is reached only through `executors`.
"""
