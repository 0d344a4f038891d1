"""The Loop subclass, its step, evaluation and optimizers."""
