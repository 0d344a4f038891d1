"""Pure JAX: no Trax, no gin."""
