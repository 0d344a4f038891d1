"""Where a run swaps activations to, and how much."""

import os
from pathlib import Path

from jax.sharding import Mesh

from reloom.config.settings import RunConfig
from reloom.layers.swap import Swap
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.stacked import StackedModel
from reloom.parallel.mesh import batch_shards
from reloom.resources import user_cache


def swap_for(model: LanguageModel, settings: RunConfig, length: int, mesh: Mesh) -> Swap | None:
    """None unless a branch has the policy 'disk'. The default is not the temporary folder, which is often in memory."""
    base = model.base if isinstance(model, AdaptedModel) else model
    if not isinstance(base, StackedModel) or not base.n_swapped:
        return None
    sequences = settings.batch_size // settings.accumulate // batch_shards(mesh) * len(mesh.local_devices)
    folder = Path(os.path.expanduser(settings.swap_dir)) if settings.swap_dir else user_cache() / "swap"
    return Swap(folder, mesh, base.n_swapped * sequences * length * base.config.d_model * 4)
