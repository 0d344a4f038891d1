"""Optimizers and learning-rate schedules. Importing this package registers them with gin."""

from reloom.optimizers.rules import AdamW, Muon, Optimizer, StockOptimizer
from reloom.optimizers.schedules import warmup_cosine, warmup_linear, warmup_rsqrt

__all__ = ["AdamW", "Muon", "Optimizer", "StockOptimizer", "warmup_cosine", "warmup_linear", "warmup_rsqrt"]
