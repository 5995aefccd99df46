"""First phase: traces a function, and binds its jaxpr as one primitive."""
