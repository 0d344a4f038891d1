"""What JAX raises when a TPU kernel does not compile. It is no `JaxRuntimeError`, and has no public name."""

from jax._src.pallas.mosaic.error_handling import MosaicError

__all__ = ["MosaicError"]
