"""Runs one launch: an elementwise program over many leaves, or a symmetric product. Private.

The kernels and `memory` import Mosaic GPU, so they are reached only through `executors`.
"""
