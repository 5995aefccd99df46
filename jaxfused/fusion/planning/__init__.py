"""Second phase: turns a jaxpr into stages of launches. Nothing here lowers or compiles."""
