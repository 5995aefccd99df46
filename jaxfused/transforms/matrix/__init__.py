"""Optimizers that treat a leaf as a matrix."""
