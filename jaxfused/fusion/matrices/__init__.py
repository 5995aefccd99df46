"""Runs a function of whole matrices in batches, and shares those among devices."""
