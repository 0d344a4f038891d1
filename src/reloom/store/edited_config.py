"""In format version 1 only config.gin describes a run's model. The record shows whether it still does."""

from etils import epath

from reloom.config import saved
from reloom.config.statements import Binding, Config
from reloom.errors import UserError
from reloom.models.resolving import saved_bindings_in_use
from reloom.store.run_folder import RunRecord, is_free
from reloom.store.stored import summarise


def require_recorded_model(config_text: str, path: epath.Path, record: RunRecord, vocab_size: int) -> None:
    lines = "".join(f"{key} = {value}\n" for key, value in record.identity.items() if "." in key)
    recorded, found = saved.model_bindings(lines), saved.model_bindings(config_text)
    fixes = [f"put back {old}" for old in recorded.bindings if str(found.find(old.key)) != str(old)]
    if not fixes:
        run = saved.parse(config_text).values_of("run")
        others = {getattr(run.get(name), "name", None) for name in ("optimizer", "schedule")}
        early = _read_before_the_model(found, recorded)
        added = found.where(
            lambda b: not (recorded.find(b.key) or is_free(b.key) or b.selector in others or _group(b) in early)
        )
        if added.bindings:  # Only building the model tells whether it reads them.
            fixes = [f"remove {binding}" for binding in saved_bindings_in_use(config_text, vocab_size, added.bindings)]
    if fixes:
        raise UserError(f"{path} was edited, and no longer describes the run's model. In it:{summarise(fixes)}")


def _read_before_the_model(found: Config, recorded: Config) -> set[tuple[str, str]]:
    """The record lacks what the optimizer, the schedule or their helpers read first, even if the model reads it too.

    The file has one group for each function, in the order of first use: `run` first, and the model's from `sizes` on.
    """
    groups = list(map(_group, found.bindings))
    start = next((i for i, b in enumerate(found.bindings) if b.selector == "run"), 0)
    end = next((i for i, b in enumerate(found.bindings) if b.selector == "sizes" and recorded.find(b.key)), len(groups))
    return set(groups[start:end]) - set(groups[end:])


def _group(binding: Binding) -> tuple[str, str]:
    return binding.scope, binding.selector.rpartition(".")[2]
