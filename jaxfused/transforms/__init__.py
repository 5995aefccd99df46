"""Each optimizer's maths, in plain `jnp`. Private."""
