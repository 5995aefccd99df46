"""Every use of JAX's private behaviour. Each is tested on all supported versions of JAX."""
