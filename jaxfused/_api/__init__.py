"""The public transformations: the maths of `transforms`, wrapped in `fuse`."""
