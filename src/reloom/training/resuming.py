"""What must stay the same for a run to resume, and the refusal when it has not."""

import logging
import shlex

from reloom.config import saved, session
from reloom.config.settings import tokenizer_options
from reloom.data import release_changes
from reloom.data.cache import TokenCache
from reloom.data.mixture import Data, MixedCache
from reloom.data.prepare import Prepared
from reloom.errors import UserError
from reloom.parallel import hosts
from reloom.store import steps
from reloom.store.run_folder import RunFolder, RunRecord, is_free
from reloom.training.plan import Plan

logger = logging.getLogger(__name__)

_FIXED = ("run.model", "run.optimizer", "run.seed", "data.max_length", "run.freeze", "run.frozen_dtype")
_TOKENIZER = ("tokenizer.vocab_size", "tokenizer.kind", "tokenizer.symbols", "tokenizer.seed")
_DATA = ("training data", "validation data")
_FIT_THE_WEIGHTS = (*_DATA, "run.optimizer", "run.seed", "run.freeze", "run.frozen_dtype", "lora.")


def identity(plan: Plan) -> dict[str, str]:
    keys = [*_FIXED, *_TOKENIZER, *sorted(key for key in plan.model_keys if not is_free(key))]
    return {key: plan.bindings[key] for key in keys}


def data_facts(data: Prepared) -> dict[str, str]:
    facts = {"tokenizer": f"{data.tokenizer.vocab_size:,} pieces ({data.tokenizer.fingerprint[:12]})"}
    return facts | dict(zip(_DATA, map(described, (data.train, data.val)), strict=True))


def described(cache: Data) -> str:
    shares = cache.shares if isinstance(cache, MixedCache) else ()
    mixed = f", with weights {' '.join(f'{float(share):.4g}' for share in shares)}" * bool(shares)
    return f"{len(cache):,} examples, {cache.n_tokens:,} tokens{mixed} ({cache.fingerprint[:12]})"


def require_same_settings(plan: Plan, record: RunRecord, folder: RunFolder) -> None:
    old, new = record.identity, identity(plan)
    # A setting that a later release adds has a default that keeps the old behaviour, so only a bound one counts.
    chosen = {session.full_key(binding) for binding in plan.config.bindings}
    keys = [key for key in new if key in old or key in chosen] + [key for key in old if "." in key and key not in new]
    if old["run.model"] != new["run.model"]:
        keys = ["run.model"]
    _refuse_differences({key: (old.get(key, "not set"), new.get(key, "not set")) for key in keys}, plan, folder)
    if stored := folder.read_model_config():  # Equal bindings can still give another model, through a user's function.
        changes = list(stored.differences(plan.model.config).items())[:8]
        _refuse_differences({path: (repr(was), repr(now)) for path, (was, now) in changes}, plan, folder)


def check_source(origin: str, folder: RunFolder) -> None:
    """A resumed run never reads `origin`. Another name only warns, since a folder may have moved."""
    first = saved.parse(folder.read_config()).values_of("run").get("init_from")
    if first is None:
        other = shlex.quote(f"{folder.path}-tuned")
        raise UserError(f"{folder.path} already holds a run, so -init_from needs another -dir, such as -dir {other}")
    if first != origin:
        logger.warning(f"{folder.path} started from {first}, and resumes. To start from {origin}, choose another -dir.")


def require_same_data(data: Prepared, plan: Plan, record: RunRecord, folder: RunFolder) -> None:
    values = {name: (record.identity[name], fact) for name, fact in data_facts(data).items()}
    cause = None
    # Only a run of format version 1 holds out single examples.
    if not record.holds_out_groups and isinstance(data.train, TokenCache) and isinstance(data.val, TokenCache):
        cause = release_changes.explain(data.val.record_keys | data.train.record_keys)
    _refuse_differences(values, plan, folder, cause if len(set(values["tokenizer"])) == 1 else None)


def require_like_scores(plan: Plan, sequences: int, folder: RunFolder) -> None:
    """The best checkpoint is chosen by comparing scores, so all must be of the same sequences."""
    new = plan.settings.eval_rows
    old = _settings(last_config(folder)).get("run.eval_rows", repr(new))
    if not old.isdecimal() or min(int(old), sequences) == min(new, sequences):
        return
    scores = hosts.from_chief(lambda: list(steps.scores(folder.checkpoints_dir).values()))
    if plan.settings.init_from or any(score is not None for score in scores):
        raise UserError(
            f"{folder.path} was scored on other sequences (run.eval_rows: was {old}, is now {new}), so new scores "
            f"could not be compared with its best. Resume with -gin 'run.eval_rows = {old}'; "
            "`reloom evaluate` scores all of them."
        )


def describe_changes(plan: Plan, folder: RunFolder) -> None:
    old, new = _settings(last_config(folder)), _settings(plan.config_text)
    if changes := [f"{key} from {old[key]} to {value}" for key, value in new.items() if old.get(key, value) != value]:
        logger.info(f"This command changes {', '.join(changes)}.")


def last_config(folder: RunFolder) -> str:
    try:
        return folder.read_config()
    except UserError:  # A run of format version 1 may have lost its config.gin, which resuming writes again.
        return ""


def _settings(config_text: str) -> dict[str, str]:
    return {binding.key: repr(binding.value) for binding in saved.parse(config_text).bindings}


def _refuse_differences(
    values: dict[str, tuple[str, str]], plan: Plan, folder: RunFolder, cause: str | None = None
) -> None:
    changed = {key: f"  {key}: was {old}, is now {new}" for key, (old, new) in values.items() if old != new}
    if not changed:
        return
    run = shlex.quote(str(folder.path))
    resume = "To resume it, use the command and the data that started it."
    config, is_edited = folder.config_file()
    is_usable = is_edited is False and not folder.is_remote and config.exists()  # -config reads only local files.
    if is_usable and not changed.keys() & {*_DATA, "tokenizer"}:
        resume = f"To resume it with its own settings: reloom train -dir {run} -config {shlex.quote(str(config))}"
    other = "To train this other model, choose another -dir."
    if all(key.startswith(_FIT_THE_WEIGHTS) for key in changed):
        without = ", and leave out -tokenizer" * bool(tokenizer_options(plan.config).model)
        other = f"To start a new run from its weights, choose another -dir, add -init_from {run}{without}"
    heading = f"{folder.path} holds a run that differs from this one:"
    raise UserError("\n".join([heading, *changed.values(), resume, *filter(None, [cause]), other]))
