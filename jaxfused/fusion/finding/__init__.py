"""Finds the optimizer in a whole train step, and leaves the model as it is."""
