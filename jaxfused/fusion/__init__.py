"""Turns a function's jaxpr into a plan of launches, and chooses how it runs. Private."""
