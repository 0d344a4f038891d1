"""Optimizers and learning-rate schedules. Importing this package registers them with gin."""

from reloom.optimizers.base import Optimizer
from reloom.optimizers.rules import AdamW, Muon
from reloom.optimizers.schedules import warmup_cosine, warmup_linear, warmup_rsqrt
from reloom.optimizers.stock import StockOptimizer

__all__ = ["AdamW", "Muon", "Optimizer", "StockOptimizer", "warmup_cosine", "warmup_linear", "warmup_rsqrt"]
