"""What a `RunSpec` describes, built, with nothing compiled or allocated yet."""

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

from reloom.compat import trax
from reloom.config import session
from reloom.config.registry import call_with_shared
from reloom.config.settings import MeshConfig, RunConfig, configured_run
from reloom.config.spec import RunSpec
from reloom.errors import UserError
from reloom.kernels.precision import native_precision
from reloom.layers.rounding import with_rounding
from reloom.layers.specs import frozen
from reloom.layers.swap import Swap
from reloom.models.building import build_model
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.resolving import model_in_force
from reloom.models.stacked import StackedModel
from reloom.optimizers import Optimizer, StockOptimizer
from reloom.parallel.sharding import batch_shards, make_mesh
from reloom.resources import user_cache
from reloom.training.objectives import NextToken, Objective
from reloom.training.step import Step
from reloom.training.trainer import Trainer

_FEWEST_STEPS = 20  # Under an objective's own number of epochs. A few rated answers would otherwise get two or three.


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: RunSpec
    trainer: Trainer

    @property
    def settings(self) -> RunConfig:
        return self.spec.run

    @property
    def max_length(self) -> int:
        return self.spec.data.max_length

    @property
    def model(self) -> LanguageModel:
        return self.trainer.step.model

    @property
    def config_text(self) -> str:
        return self.spec.settings.text()

    def total_steps(self, sequences_per_epoch: int) -> int:
        run = self.settings
        if run.epochs is None:
            return run.steps
        is_objectives = (epochs := self.spec.settings.find("run.epochs")) and epochs.via == run.objective
        return max(math.ceil(run.epochs * sequences_per_epoch / run.batch_size), _FEWEST_STEPS if is_objectives else 1)

    def schedule(self, steps: int) -> Callable[[int], float]:
        with session.in_force(self.spec.settings):
            return schedule_in_force(configured_run(), steps)


def make_plan(
    spec: RunSpec,
    vocab_size: int | None = None,
    mesh: Mesh | None = None,
    scores_all: bool = False,
    objective: Callable[[LanguageModel], Objective | None] = lambda model: None,
) -> Plan:
    """`vocab_size` is the tokenizer's. `scores_all` says that the data is plain text, so the head skips no token.

    `objective` gives any other than that of `sft`.
    """
    assert spec.model
    run, length, mesh = spec.run, spec.data.max_length, mesh or mesh_for(spec.mesh)
    config = dataclasses.replace(spec.model, vocab_size=vocab_size or spec.model.vocab_size)
    with session.in_force(spec.settings):  # The optimizer may be the user's own code, as a block may.
        code = configured_run()
        optimizer = optimizer_in_force(code)
        model = model_in_force(code.model, config.vocab_size, length) if config.needs_gin else build_model(config)
    step = Step(
        model,
        optimizer,
        compute_dtype(run.precision, mesh),
        run.accumulate,
        run.clip_norm,
        objective=objective(model) or NextToken(run.label_smoothing, scored_only=not scores_all),
        attention_kernel=run.attention_kernel,
        activation_budget=1e6 * run.activation_megabytes,
        swap=swap_for(model, run, length, mesh),
    )
    specs = frozen(model.specs(), run.freeze, run.frozen_dtype.replace("auto", "float32"))
    specs = with_rounding(specs, run.quantize)
    return Plan(dataclasses.replace(spec, model=model.config), Trainer(step, mesh, run.batch_size, length, specs))


def why_not_quantizable(model: LanguageModel, mesh: Mesh) -> str | None:
    if not isinstance(model, AdaptedModel):
        return "this run has no adapters. Add -config lora"
    if not isinstance(model.base, StackedModel) or model.config.reversible:
        return "this model is reversible, or one of Trax's own. Choose another"
    if mesh.shape["fsdp"] * mesh.shape["tensor"] > 1 or len(mesh.local_devices) < mesh.size:
        return "they cannot be split over devices or hosts. Use one host, with mesh.fsdp and mesh.tensor at 1"
    return None


def mesh_for(layout: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    return make_mesh(layout.fsdp, layout.tensor, devices)


def swap_for(model: LanguageModel, settings: RunConfig, length: int, mesh: Mesh) -> Swap | None:
    """None unless a branch has the policy 'disk'. The default is not the temporary folder, which is often in memory."""
    base = model.base if isinstance(model, AdaptedModel) else model
    if not isinstance(base, StackedModel) or not base.n_swapped:
        return None
    sequences = settings.batch_size // settings.accumulate // batch_shards(mesh) * len(mesh.local_devices)
    folder = Path(os.path.expanduser(settings.swap_dir)) if settings.swap_dir else user_cache() / "swap"
    return Swap(folder, mesh, base.n_swapped * sequences * length * base.config.d_model * 4)


def compute_dtype(precision: str, mesh: Mesh) -> DTypeLike:
    """`resolve` settles 'auto' for a new run. One that was stored with it trained in float32 on a CPU or an old GPU."""
    if precision != "auto":
        return jnp.dtype(precision)
    return jnp.dtype("bfloat16" if native_precision(mesh) == "bfloat16" else "float32")


def optimizer_in_force(settings: RunConfig) -> Optimizer:
    is_class = isinstance(settings.optimizer, type)
    if not is_class or not issubclass(settings.optimizer, Optimizer | trax.optimizers.base.Optimizer):
        raise UserError("run.optimizer is not an optimizer. Try @AdamW, @Muon, @Adam or @Adafactor.")
    # Trax's optimizers take a rate too, but the schedule overrides it, so a binding for it is reported as ignored.
    optimizer = settings.optimizer(**{"learning_rate": 0.0} if not issubclass(settings.optimizer, Optimizer) else {})
    return optimizer if isinstance(optimizer, Optimizer) else StockOptimizer(optimizer)


def schedule_settings(settings: RunConfig, steps: int) -> dict[str, Any]:
    return {"learning_rate": settings.learning_rate, "warmup_steps": settings.warmup_steps, "steps": steps}


def schedule_in_force(settings: RunConfig, steps: int) -> Callable[[int], float]:
    try:
        schedule = call_with_shared(settings.schedule, **schedule_settings(settings, steps))
        with trax.fastmath.use_backend(trax.fastmath.Backend.NUMPY):
            float(schedule(1))
    except (TypeError, ValueError, ZeroDivisionError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"run.schedule gives no learning rate ({cause}). Check its bindings, or use @warmup_linear."
        ) from None
    return schedule
