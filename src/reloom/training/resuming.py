"""What must stay the same for a run to resume, and the refusal when it has not."""

import logging

from reloom.config import saved, session
from reloom.errors import UserError
from reloom.store.run_folder import RunFolder, RunRecord
from reloom.training.plan import Plan

logger = logging.getLogger(__name__)

_FIXED = ("run.model", "run.optimizer", "run.seed", "data.max_length", "run.freeze", "run.frozen_dtype")
_TOKENIZER = ("tokenizer.vocab_size", "tokenizer.kind", "tokenizer.symbols", "tokenizer.seed")


def _is_free(key: str) -> bool:
    """These are read with the model, but change neither its weights' meaning nor what it computes when used."""
    return key.startswith("recompute.") or key.endswith(("dropout", ".chunk_tokens"))


def identity(plan: Plan) -> dict[str, str]:
    keys = [*_FIXED, *_TOKENIZER, *sorted(key for key in plan.model_keys if not _is_free(key))]
    return {key: plan.bindings[key] for key in keys}


def require_same_settings(plan: Plan, record: RunRecord, folder: RunFolder) -> None:
    old, new = record.identity, identity(plan)
    # A setting that a later release adds has a default that keeps the old behaviour, so only a bound one counts.
    chosen = {session.full_key(binding) for binding in plan.config.bindings}
    keys = [key for key in new if key in old or key in chosen] + [key for key in old if "." in key and key not in new]
    if old["run.model"] != new["run.model"]:
        keys = ["run.model"]
    _refuse_differences({key: (old.get(key, "not set"), new.get(key, "not set")) for key in keys}, folder)
    if stored := folder.read_model_config():  # Equal bindings can still give another model, through a user's function.
        changes = list(stored.differences(plan.model.config).items())[:8]
        _refuse_differences({path: (repr(was), repr(now)) for path, (was, now) in changes}, folder)


def check_source(origin: str, folder: RunFolder) -> None:
    """A resumed run never reads `origin`. Another name only warns, since a folder may have moved."""
    first = saved.parse(folder.read_config()).values_of("run").get("init_from")
    if first is None:
        raise UserError(f"{folder.path} already holds a run, so -init_from needs another -dir, such as -dir tuned.")
    if first != origin:
        logger.warning(f"{folder.path} started from {first}, and resumes. To start from {origin}, choose another -dir.")


def require_same_data(facts: dict[str, str], record: RunRecord, folder: RunFolder) -> None:
    _refuse_differences({name: (record.identity[name], fact) for name, fact in facts.items()}, folder)


def _refuse_differences(values: dict[str, tuple[str, str]], folder: RunFolder) -> None:
    lines = [f"  {key}: was {old}, is now {new}" for key, (old, new) in values.items() if old != new]
    if lines:
        remedy = (
            "Resume with the command that started it (its saved config, as -config, holds every setting). "
            f"Or choose another -dir, with -init_from {folder.path} to start from these weights."
        )
        raise UserError("\n".join([f"{folder.path} holds a run that differs from this one:", *lines, remedy]))
