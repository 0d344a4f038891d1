"""The settings of training and evaluation, as flags and as Python keywords, and the checks of those keywords."""

import contextlib
import dataclasses
import difflib
import logging
import math
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from reloom.checks import OBJECTIVES, PRECISIONS, QUANTIZED_TYPES
from reloom.data.options import FORMATS, DataOptions
from reloom.errors import ReloomError, UserError, from_os_error

if TYPE_CHECKING:
    from reloom.config.layering import Given

logger = logging.getLogger(__name__)

_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "True or False", list: "text or a list of texts"}
_KINDS[tuple] = "a list of numbers"


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    binding: str | None
    kind: type  # A list takes several texts, a tuple several numbers, and a bool none.
    metavar: str | None
    help: str
    choices: tuple[str, ...] | None = None


_REWARD = "exact_match|FILE.py:FUNCTION"
# fmt: off
READING = (
    Flag("format", "data.format", str, None, "how to read the files (default: recognise it)", FORMATS),
    Flag("columns", "data.columns", str, "CONTEXT,RESPONSE", "the columns or keys to use, by name or number"),
    Flag("turns", "data.turns", str, "SPEAKER,TEXT[,SCENE]", "make conversations of a script with one turn a row"),
    Flag("assistant", "data.assistant", str, "NAME[,NAME]", "the speakers or roles whose turns are learnt"),
    Flag("ignore", "data.ignore", str, "KEY[,KEY]", "read the records as if they lacked these keys"),
    Flag("keep", "data.keep", str, "KEY=VALUE[,VALUE]", "read only such records; also 'KEY>=NUMBER'"),
    Flag("count_from", "data.count_from", int, "0|1", "the number by which a quiz's answers mean the first option"),
    Flag("encoding", "data.encoding", str, None, "the files' encoding, where it is neither UTF-8 nor UTF-16"),
    Flag("skip_bad_lines", "data.skip_bad_lines", bool, None, "skip and count unreadable lines"),
)
DATA = (
    Flag("train", "data.train", list, "SOURCE", "files, folders, globs, URLs, hf:ID, tfds:NAME (default: the sample)"),
    Flag("weights", "data.weights", tuple, "W", "mix the sources of -train: each one's share of the sequences"),
    Flag("val", "data.val", list, "SOURCE", "validation data (default: a share of -train is held out)"),
    Flag("system", "data.system", str, "TEXT", "the system turn of examples that have none; the model keeps it"),
    Flag("max_length", "data.max_length", int, "N", "tokens in a sequence"),
    Flag("vocab_size", "tokenizer.vocab_size", int, "N", "pieces that the tokenizer learns"),
    Flag("tokenizer", "tokenizer.model", str, "MODEL", "an existing SentencePiece model, as a path or URL"),
    Flag("config", None, str, "FILE_OR_PRESET", "a gin file or a preset (default: ./config.gin)"),
    Flag("gin", None, list, "BINDING", "a binding such as 'run.model = @GPT2'; repeatable"),
    *READING,
)
TRUST = Flag("trust_code", None, bool, None, "let stored settings import and call code that you have not trained here")
NUMBERS = (
    Flag("precision", "run.precision", str, None, "the operands of matmuls (default: auto, the fastest)", PRECISIONS),
    Flag("quantize", "run.quantize", str, None, "hold the weights that do not train in fewer bits", QUANTIZED_TYPES),
)
TRAINING = (
    *DATA,
    Flag("steps", "run.steps", int, "N", "the total number of steps"),
    Flag("minutes", "run.minutes", float, "M", "in place of -steps: fit the whole schedule into M minutes of steps"),
    Flag("batch_size", "run.batch_size", int, "N", "sequences per step, over all devices"),
    Flag("seed", "run.seed", int, "N", "decides the first weights, the data's order and dropout"),
    Flag("checkpoint_every", "run.checkpoint_every", int, "N", "steps between checkpoints"),
    Flag("eval_every", "run.eval_every", int, "N", "steps between evaluations"),
    Flag("init_from", "run.init_from", str, "MODEL", "fine-tune a run, a bundle, or a Hugging Face folder or Hub id"),
    Flag("objective", "run.objective", str, None, "how to learn (default: sft, which imitates answers)", OBJECTIVES),
    Flag("reward", "run.reward", str, _REWARD, "for grpo: what judges an answer (default: exact_match)"),
    Flag("teacher", "run.teacher", str, "MODEL", "for distill: a run, a bundle, or a Hugging Face folder or Hub id"),
    *NUMBERS,
    Flag("track", None, list, "NAME", "also send the settings and metrics to wandb or mlflow"),
    Flag("dry_run", None, bool, None, "print the config, sizes and memory estimate, and stop"),
    Flag("topology", None, str, "SLICE", "with -dry_run: compile for a TPU slice such as v5e-8, without its chips"),
    Flag("tpu", None, str, "ADDRESS[:PORT]", "train on TPUs: worker 0's address, or grpc://HOST:PORT"),
    Flag("coordinator", None, str, "HOST:PORT", "where the processes of a cluster meet"),
    Flag("processes", None, int, "N", "how many processes the cluster has"),
    Flag("process_id", None, int, "I", "which of them this is, from 0"),
    TRUST,
)
SWEEPING = (
    Flag("vary", None, list, "'NAME = [VALUE, ...]'", "a binding, or config, and the values to try; repeatable"),
    Flag("seeds", None, int, "N", "train each combination with the seeds from 0 to N - 1"),
    Flag("out", None, str, "FILE", "the report, a .html or .png file (default: report.html in -dir)"),
)
EVALUATION = (
    Flag("val", None, list, "SOURCE", "what to score (default: the run's validation data)"),
    Flag("answers", None, bool, None, "answer each context greedily, as for labels; give exact_match and chrf"),
    Flag("reward", None, str, _REWARD, "give the greedy answers' mean reward (default: a grpo run's own)"),
    Flag("limit", None, int, "N", "score only N examples, evenly spread"),
    Flag("out", None, str, "FILE", "write each context, expected answer and answer as JSON Lines"),
    Flag("max_length", None, int, "N", "tokens in a sequence (default: as in training)"),
    Flag("by_position", None, bool, None, "also give the loss by position, to see whether more context lowers it"),
    Flag("batch_size", None, int, "N", "sequences scored at once (default: about 4,096 tokens' worth)"),
    *READING,
)
# fmt: on


def config_from(values: Mapping[str, Any]) -> "Given":
    """The gin file, under `gin`, under the other flags. A value of None is a flag that was not given."""
    from reloom.config.layering import load_config

    given = {name: value for name, value in values.items() if value is not None}
    bindings = {flag.binding: given[flag.name] for flag in TRAINING if flag.binding and flag.name in given}
    if "vocab_size" in given and given.keys() & {"tokenizer", "init_from", "teacher"}:
        logger.warning("-vocab_size is ignored: the tokenizer of -tokenizer, -init_from or -teacher keeps its size.")
    if "steps" in given and "minutes" in given:
        raise UserError("-steps and -minutes both set the length of the run. Leave out one of them.")
    if "steps" in given:
        bindings |= {"run.epochs": None, "run.minutes": None}
    if not 0 < given.get("minutes", 1) < math.inf:  # Gin cannot write the others.
        raise UserError(f"-minutes {given['minutes']:g} is impossible. Give a number above 0.")
    DataOptions(weights=given.get("weights"))  # Nor can it write an infinite weight.
    return load_config(given.get("config"), given.get("gin", ()), bindings)


_NAMES = "|".join([*(flag.name for flag in (*TRAINING, *EVALUATION, *SWEEPING)), "dir", "checkpoint"])
# Quoted text and whole commands match first, and so stay as they are.
_FLAG = re.compile(rf"""(?<!\w)'[^'\n]*'|"[^"\n]*"|\breloom \w+ -.*|(?<![^\s(])-({_NAMES})(?![\w/-]|\.\w)( (?=\d))?""")


def checked(values: Mapping[str, Any], flags: Sequence[Flag], function: str) -> dict[str, Any]:
    """The values that are not None, as plain ones that gin can write out."""
    known = {flag.name: flag for flag in flags}
    for name in values.keys() - known.keys():
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]}?" if close else "Give other settings as gin=['NAME = VALUE']."
        raise UserError(f"{function} does not take {name}. {remedy if close or 'gin' in known else 'Leave it out.'}")
    return {name: plain(name, value, known[name].kind) for name, value in values.items() if value is not None}


def plain(name: str, value: Any, kind: type) -> Any:
    if kind is list and isinstance(value, str | os.PathLike | list | tuple):
        return [plain(name, item, str) for item in (value if isinstance(value, list | tuple) else [value])]
    if kind is tuple and isinstance(value, list | tuple):
        return [plain(name, item, float) for item in value]
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    accepted = {int: numbers.Integral, float: numbers.Real, bool: bool}.get(kind, ())
    if isinstance(value, accepted) and isinstance(value, bool) == (kind is bool):
        return kind(value)
    raise UserError(f"{name} takes {_KINDS[kind]}, not {type(value).__name__}.")


@contextlib.contextmanager
def python_errors() -> Iterator[None]:
    """Messages name flags, such as -batch_size 8. Here they become keywords, such as batch_size=8."""
    try:
        yield
    except ReloomError as error:
        error.args = (_FLAG.sub(_as_keyword, str(error)),)
        raise
    except OSError as error:
        if explained := from_os_error(error):
            raise explained from error
        raise


def _as_keyword(match: re.Match[str]) -> str:
    if not match[1]:
        return match[0]
    return f"{match[1]}=" if match[2] else f"`{match[1]}`"
