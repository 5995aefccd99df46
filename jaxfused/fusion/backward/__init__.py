"""Rewrites a train step so that it updates each layer as the backward pass leaves it."""
