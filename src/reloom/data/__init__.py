"""Files to batches. Imports no JAX."""
