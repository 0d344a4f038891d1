"""Curves and a table that compare runs. It reads run folders without JAX or Trax."""
