"""`python -m jaxfused.bench`: jaxfused, optax and torch side by side. Nothing else imports it."""
