"""Everything that a config describes, built and checked, with nothing compiled or allocated yet."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from reloom import resources
from reloom.compat import trax
from reloom.config import session
from reloom.config.legacy import require_axial_length
from reloom.config.registry import call_with_shared, wanted_settings
from reloom.config.settings import MeshConfig, RunConfig, configured_data, configured_tokenizer
from reloom.config.statements import Binding, Config, Reference, bound
from reloom.config.upgrades import is_upgrade
from reloom.errors import UserError
from reloom.layers.specs import frozen
from reloom.layers.swap import Swap
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.resolving import model_in_force, unused_sizes
from reloom.models.stacked import StackedModel
from reloom.optimizers import Optimizer, StockOptimizer
from reloom.parallel.sharding import batch_shards, make_mesh
from reloom.resources import user_cache
from reloom.training.step import Step
from reloom.training.trainer import Trainer

_KEY, _ROUNDED = "run.batch_size", "the number of devices"
_DEFAULTS = bound({"run.optimizer": Reference("AdamW"), "run.schedule": Reference("warmup_linear")}, "the defaults")


def with_even_batch(config: Config, settings: RunConfig, shards: int) -> Config:
    """`settings` are those of `config`."""
    size, unit = settings.batch_size, shards * settings.accumulate
    if size % unit == 0:
        return config
    below = size // unit * unit
    if not _is_chosen(config.find(_KEY)):
        return config + bound({_KEY: below + unit}, _ROUNDED)
    sizes = " or ".join(str(size) for size in (below, below + unit) if size)
    raise UserError(
        f"a batch of {size} sequences does not divide among {shards} device(s) "
        f"and {settings.accumulate} micro-batch(es). Use -batch_size {sizes}, or any multiple of {unit}."
    )


def rounded_from(config: Config) -> int | None:
    """The size that `with_even_batch` replaced, if it did."""
    if not (last := config.find(_KEY)) or last.where != _ROUNDED:
        return None
    return config.where(lambda binding: binding is not last).values_of("run").get("batch_size", RunConfig.batch_size)


def _is_chosen(binding: Binding | None) -> bool:
    if binding is None:
        return False
    file = Path(binding.where.rpartition(", line ")[0]).resolve()
    if file == resources.DEFAULT_CONFIG:  # In a clone, that is also the file that users edit.
        return binding.value != RunConfig.batch_size
    return not (file.suffix == ".gin" and file.is_relative_to(resources.PRESETS))


def swap_for(model: LanguageModel, settings: RunConfig, length: int, mesh: Mesh) -> Swap | None:
    """None unless a branch has the policy 'disk'. The default is not the temporary folder, which is often in memory."""
    base = model.base if isinstance(model, AdaptedModel) else model
    if not isinstance(base, StackedModel) or not base.n_swapped:
        return None
    sequences = settings.batch_size // settings.accumulate // batch_shards(mesh) * len(mesh.local_devices)
    folder = Path(os.path.expanduser(settings.swap_dir)) if settings.swap_dir else user_cache() / "swap"
    return Swap(folder, mesh, base.n_swapped * sequences * length * base.config.d_model * 4)


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    settings: RunConfig
    max_length: int
    trainer: Trainer
    bindings: dict[str, str]  # Every binding in force, defaults included.
    model_keys: frozenset[str]  # Those that building the model read.
    ignored: tuple[Binding, ...]

    @property
    def model(self) -> LanguageModel:
        return self.trainer.step.model

    @property
    def config_text(self) -> str:
        return session.config_text(self.config, self.bindings)

    def total_steps(self, sequences_per_epoch: int) -> int:
        epochs = self.settings.epochs
        return (
            self.settings.steps
            if epochs is None
            else math.ceil(epochs * sequences_per_epoch / self.settings.batch_size)
        )

    def schedule(self, steps: int) -> Callable[[int], float]:
        with session.in_force(self.config):
            return _schedule(self.settings, steps)


def make_plan(
    config: Config,
    vocab_size: int,
    mesh: Mesh | None = None,
    devices: Sequence[jax.Device] | None = None,
    scores_all: bool = False,
) -> Plan:
    """Without a `mesh`, the config's is laid over `devices`, or else over all that there are.

    `scores_all` says that the data is plain text, which leaves the head no tokens to skip.
    """
    config = _DEFAULTS + config
    with session.in_force(config):
        layout = MeshConfig()
        mesh = mesh or make_mesh(layout.fsdp, layout.tensor, devices)
        config = with_even_batch(config, RunConfig(), batch_shards(mesh))
    with session.in_force(config):
        settings, length = RunConfig(), configured_data().max_length
        require_axial_length(config, length)
        configured_tokenizer()  # These two are called to be listed among the bindings in force.
        MeshConfig()
        optimizer = _optimizer(settings)
        _schedule(settings, settings.steps)
        before = session.used_bindings()
        model = model_in_force(settings.model, vocab_size, length)
        bindings = session.used_bindings()
        ignored = _ignored(config, settings, bindings)
    dtype = compute_dtype(settings.precision, mesh)
    step = Step(
        model,
        optimizer,
        dtype,
        settings.accumulate,
        settings.clip_norm,
        settings.label_smoothing,
        settings.attention_kernel,
        scored_only=not scores_all,
        activation_budget=1e6 * settings.activation_megabytes,
        swap=swap_for(model, settings, length, mesh),
    )
    specs = frozen(model.specs(), settings.freeze, settings.frozen_dtype.replace("auto", "float32"))
    trainer = Trainer(step, mesh, settings.batch_size, length, specs)
    return Plan(config, settings, length, trainer, bindings, frozenset(bindings.keys() - before.keys()), ignored)


def compute_dtype(precision: str, mesh: Mesh) -> DTypeLike:
    if precision != "auto":
        return jnp.dtype(precision)
    platform = mesh.devices.flat[0].platform
    capability = str(getattr(mesh.local_devices[0], "compute_capability", "")) if platform == "gpu" else ""
    is_ampere_or_later = capability.partition(".")[0].isdigit() and float(capability) >= 8
    return jnp.dtype("bfloat16" if platform == "tpu" or is_ampere_or_later else "float32")


def _optimizer(settings: RunConfig) -> Optimizer:
    is_class = isinstance(settings.optimizer, type)
    if not is_class or not issubclass(settings.optimizer, Optimizer | trax.optimizers.base.Optimizer):  # type: ignore[arg-type]
        raise UserError("run.optimizer is not an optimizer. Try @AdamW, @Muon, @Adam or @Adafactor.")
    # Trax's optimizers take a rate too, but the schedule overrides it, so a binding for it is reported as ignored.
    optimizer = settings.optimizer(**{"learning_rate": 0.0} if not issubclass(settings.optimizer, Optimizer) else {})  # type: ignore[arg-type,misc]
    return optimizer if isinstance(optimizer, Optimizer) else StockOptimizer(optimizer)


def _schedule_settings(settings: RunConfig, steps: int) -> dict[str, Any]:
    return {"learning_rate": settings.learning_rate, "warmup_steps": settings.warmup_steps, "steps": steps}


def _schedule(settings: RunConfig, steps: int) -> Callable[[int], float]:
    try:
        schedule = call_with_shared(settings.schedule, **_schedule_settings(settings, steps))  # type: ignore[arg-type]
        with trax.fastmath.use_backend(trax.fastmath.Backend.NUMPY):
            float(schedule(1))
    except (TypeError, ValueError, ZeroDivisionError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"run.schedule gives no learning rate ({cause}). Check its bindings, or use @warmup_linear."
        ) from None
    return schedule


def _ignored(config: Config, settings: RunConfig, used: dict[str, str]) -> tuple[Binding, ...]:
    assert settings.model and settings.schedule
    offered = _schedule_settings(settings, 1)
    unused = {
        f"run.{name}" for name in offered.keys() - wanted_settings(settings.schedule, **offered).keys() - {"steps"}
    }
    unused |= unused_sizes(settings.model)
    read = used.keys() | {key.rpartition("/")[2] for key in used}  # A scope inherits the unscoped bindings.
    last = {session.full_key(binding): binding for binding in config.bindings}
    ignored = (binding for key, binding in last.items() if key in unused or key not in read)
    return tuple(binding for binding in ignored if not is_upgrade(binding))  # One line swaps a preset's model.
