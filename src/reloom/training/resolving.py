"""`resolve`: from flags, a gin file, a source model and a saved run to one `RunSpec`.

From the weakest to the strongest, a new run's settings come from the defaults, its source model, the fine-tuning
preset, the gin file and the flags. A run that goes on starts from its saved settings instead of the first four.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from reloom.config import layering, session, trust
from reloom.config.layering import LOCAL_CONFIG, Draft, Given
from reloom.config.registry import wanted_settings
from reloom.config.settings import (
    RunConfig,
    configured_data,
    configured_mesh,
    configured_objectives,
    configured_run,
    configured_tokenizer,
)
from reloom.config.spec import RunSpec
from reloom.config.statements import Binding, Config, Reference, bound
from reloom.config.trax_files import require_axial_length
from reloom.data.sources import Locations
from reloom.data.templates import Template
from reloom.errors import UserError
from reloom.evaluation.rewards import Reward
from reloom.formats.importing import read_outline, read_source
from reloom.kernels.precision import fastest_precision, native_precision
from reloom.kernels.target import platform
from reloom.layers.specs import frozen
from reloom.models.resolving import model_in_force, unused_sizes
from reloom.parallel import hosts
from reloom.parallel.sharding import batch_shards, weight_shardings
from reloom.store.loading import is_run
from reloom.store.run_data import locations_for, suited_to_labels
from reloom.store.run_folder import RunFolder
from reloom.store.stored import StoredWeights
from reloom.training import facts, finetuning, methods, resuming
from reloom.training.distillation import Teacher
from reloom.training.plan import (
    mesh_for,
    optimizer_in_force,
    schedule_in_force,
    schedule_settings,
    why_not_quantizable,
)

_DEFAULTS = bound(
    {"run.optimizer": Reference("AdamW"), "run.schedule": Reference("warmup_linear")}, "the defaults", "default"
)
_CODE = ("model", "optimizer", "schedule")


class Spelt(NamedTuple):
    spec: RunSpec
    model_keys: frozenset[str]  # The settings that building the model read.
    ignored: tuple[Binding, ...]  # The user's, which nothing read.
    rounded_from: int | None  # The batch size that did not divide among the devices.


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A run's spec, with what else was found on the way and is not stored."""

    draft: Draft  # With the spec spelt out.
    locations: Locations
    ignored: tuple[Binding, ...]
    rounded_from: int | None
    template: Template | None = None  # That of the model which goes on training.
    source: StoredWeights | None = None  # None on a resume too: the source has served, and may be gone.
    teacher: Teacher | None = None
    reward: Reward | None = None

    @property
    def spec(self) -> RunSpec:
        return self.draft.spec


def resolve(
    given: Given,
    folder: RunFolder | None = None,
    trust_code: bool = False,
    devices: Sequence[jax.Device] | None = None,
    sizes_only: bool = False,
    before_models: Callable[[Draft], Reward | None] = lambda draft: None,
    may_fetch: bool = True,
) -> Resolved:
    """Finds every fault of the settings before the data is prepared. `sizes_only` leaves a Hub model's weights unread.

    `before_models` may refuse a run sooner, and gives its reward.
    """
    has_trained = bool(folder and folder.has_checkpoints())
    draft = layering.draft(given, folder.read_spec() if folder else None, has_trained)
    locations = locations_for(draft, folder)
    draft = suited_to_labels(draft, given, locations, may_fetch)
    spec, saved, source, template, vocab_size = draft.spec, draft.saved, None, None, None
    if saved and not trust_code:
        spec = spec.with_settings(trust.confined_run(spec.settings, draft.chosen))
    if folder and saved and has_trained:
        resuming.require_same_source(saved, spec, folder)
        template = folder.read_template()
    methods.require_own_settings(spec)
    reward = before_models(draft)
    if not (saved and has_trained) and (name := spec.source) is not None:
        if spec.tokenizer.model:
            raise UserError("-init_from brings its own tokenizer, which its weights need. Leave out -tokenizer.")
        has_file = given.file is not None or spec.local_config is not None
        if sizes_only and (outline := read_outline(name)):
            spec, vocab_size = finetuning.shaped_like(spec, outline, has_file), outline.vocab_size
        else:
            stored = read_source(name)
            spec, source = finetuning.starting_from(spec, stored, has_file, trust_code, is_run(name))
            template = finetuning.template_to_train(source)
    if teacher := Teacher.read(spec.teacher, trust_code) if spec.teacher else None:
        template = template or teacher.template
        teacher.require_tokens_of(template.tokenizer)
    if not (saved and has_trained):
        spec = methods.with_defaults(spec)
    vocab_size = template.tokenizer.vocab_size if template else vocab_size
    spelt = spell_out(spec, vocab_size, devices)
    if not saved and (for_faq := facts.for_faq(spec, spelt.spec, draft.chosen, template)):
        spelt = spell_out(for_faq, vocab_size, devices)
    if folder and saved and has_trained:
        resuming.require_same_model(saved, spelt.spec, spelt.model_keys, folder)
    draft = draft._replace(spec=_with_precision(spelt.spec, saved if has_trained else None, devices))
    found = template, source, teacher, reward
    return Resolved(draft, locations, spelt.ignored, spelt.rounded_from, *found)


def _with_precision(spec: RunSpec, saved: RunSpec | None, devices: Sequence[jax.Device] | None) -> RunSpec:
    """'auto' is settled once, so that a run resumes exactly on any machine."""
    if spec.run.precision != "auto":
        return spec
    assert spec.model
    if saved:
        choice = saved.settings.by_key().get("run.precision", "auto")
    elif platform(mesh := mesh_for(spec.mesh, devices)) == "cpu" and hosts.host_count() == 1:  # Hosts might disagree.
        choice = fastest_precision(spec.model.d_model)
    else:
        choice = native_precision(mesh)
    return spec.with_settings((spec.settings + bound({"run.precision": choice}, "'auto'", "default")).last_of_each())


def spell_out(
    spec: RunSpec, vocab_size: int | None = None, devices: Sequence[jax.Device] | None = None, mesh: Mesh | None = None
) -> Spelt:
    """Runs gin once, to learn which settings are read and what the defaults are."""
    config = _DEFAULTS + spec.settings
    with session.in_force(config):
        run, data, tokenizer, layout = configured_run(), configured_data(), configured_tokenizer(), configured_mesh()
        mesh = mesh or mesh_for(layout, devices)
        batch_size = even_batch(run, config.find("run.batch_size"), batch_shards(mesh))
        require_axial_length(config, data.max_length)
        before = session.keys_in_use()
        model = model_in_force(run.model, vocab_size or tokenizer.vocab_size, data.max_length)
        model_keys = session.keys_in_use() - before
        optimizer_in_force(run)
        if run.objective in configured_objectives:
            configured_objectives[run.objective]()
        schedule_in_force(run, run.steps)
        settings, ignored = session.in_use(config), _ignored(config, run)
    weight_shardings(frozen(model.specs(), run.freeze, "float32"), mesh)  # Each refuses what cannot be done.
    if run.quantize and (reason := why_not_quantizable(model, mesh)):
        raise UserError(f"-quantize rounds the weights under LoRA's adapters, and {reason}, or leave it out.")

    def evaluated(binding: Binding) -> Binding:
        """So that these can be read without gin, even if a function or a constant gave them."""
        values = {"run": run, "mesh": layout}.get(binding.selector)
        if values is None or binding.parameter in _CODE or not isinstance(binding.value, Reference):
            return binding
        return dataclasses.replace(binding, value=getattr(values, binding.parameter))

    settings = Config(settings.imports, tuple(map(evaluated, settings.bindings)))
    is_rounded = batch_size != run.batch_size
    if is_rounded:
        settings += bound({"run.batch_size": batch_size}, "the number of devices", "default")
    spec = dataclasses.replace(spec, settings=settings.last_of_each(), model=model.config)
    return Spelt(spec, frozenset(model_keys), ignored, run.batch_size if is_rounded else None)


def even_batch(run: RunConfig, binding: Binding | None, shards: int) -> int:
    """A batch must divide among the devices and micro-batches. The user's own is refused, and any other rounded up."""
    size, unit = run.batch_size, shards * run.accumulate
    below = size // unit * unit
    is_untouched = binding and binding.via == LOCAL_CONFIG and size == RunConfig.batch_size
    if size == below or binding is None or binding.origin != "user" or is_untouched:
        return size if size == below else below + unit
    sizes = " or ".join(str(size) for size in (below, below + unit) if size)
    raise UserError(
        f"a batch of {size} sequences does not divide among {shards} device(s) "
        f"and {run.accumulate} micro-batch(es). Use -batch_size {sizes}, or any multiple of {unit}."
    )


def _ignored(config: Config, run: RunConfig) -> tuple[Binding, ...]:
    """Only the user's own count, so that one line can swap a preset's model or optimizer."""
    offered, used = schedule_settings(run, 1), session.keys_in_use()
    unused = {f"run.{name}" for name in offered.keys() - wanted_settings(run.schedule, **offered).keys() - {"steps"}}
    unused |= unused_sizes(run.model)
    if (late := config.find("LSHBlock.late_values")) and late.value is not None:
        unused |= {"LSHBlock.n_hashes", "LSHBlock.n_buckets", "LSHBlock.next_values"}
    read = used | {key.rpartition("/")[2] for key in used}  # A scope inherits the unscoped bindings.
    last = {session.full_key(binding): binding for binding in config.bindings}
    return tuple(b for key, b in last.items() if b.origin == "user" and (key in unused or key not in read))
