"""Rewards: the user's function or the built-in one, and the answers that it is given to judge."""

import contextlib
import inspect
import math
import reprlib
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reloom.config import trust
from reloom.config.spec import IN_PYTHON
from reloom.data.cache import RatedExample, TokenCache
from reloom.data.feedback import fitted_prompt
from reloom.data.notes import counted
from reloom.errors import UserError
from reloom.generation.engine import Engine
from reloom.generation.prompts import TokenIds
from reloom.generation.settings import Sampling
from reloom.parallel import hosts
from reloom.store.loading import LoadedModel

EXACT_MATCH = "exact_match"
MOST_SLOTS = 32
_KEYWORDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class RewardError(UserError):
    """The function failed on some answers. The run is sound, so it saves before it stops."""


class Completed(NamedTuple):
    example: int
    prompt: list[int]  # As the model saw it.
    ids: list[int]  # With the end token, if it came.
    text: str
    is_truncated: bool


class Reward:
    def __init__(self, name: str, function: Callable[..., Any] | None = None, is_trusted: bool = True) -> None:
        """`name` is the setting. A file runs only if it `is_trusted`, or this user has trained with it as it is."""
        file, _, self.name = name.rpartition(":")
        self.file = Path(file).expanduser() if file.endswith(".py") else None
        self._function = function
        if function or name == EXACT_MATCH:
            return
        if file == IN_PYTHON:
            raise UserError(
                f"the run's reward is the Python function {self.name}, which it cannot store. "
                f"Pass it again as reward={self.name}, or give -reward FILE.py:{self.name}."
            )
        if not self.file:
            raise UserError(f"-reward takes {EXACT_MATCH} or FILE.py:FUNCTION, not {name!r}.")
        if not self.file.is_file():
            raise UserError(f"the reward's file {file} does not exist. Give -reward FILE.py:{self.name}.")
        if not is_trusted:
            trust.require_trained_file(self.file, "the run's reward", f"give -reward {name}")
        self._function = _function_in(self.file, self.name)

    def fingerprint(self) -> str | None:
        """Of its code, which may be edited between two runs. None if there is none to read."""
        with contextlib.suppress(OSError, TypeError):
            if self._function:
                code = self.file.read_bytes() if self.file else inspect.getsource(self._function).encode()
                return f"{self.name} ({zlib.crc32(code):08x})"
        return None

    def require_answers(self, missing: int) -> None:
        if missing and not self._function:
            raise UserError(
                f"the reward {EXACT_MATCH} compares each answer with the expected one, and the data has prompts with "
                "none. Add a key such as answer to each, or give -reward FILE.py:FUNCTION."
            )

    def __call__(self, cache: TokenCache, answers: Sequence[Completed]) -> list[float]:
        """The chief calls the function, and every host gets its numbers or its failure."""
        records = [cache.rated(answer.example) for answer in answers]
        if not self._function:
            return [float(x.text.strip() == record.answer.strip()) for x, record in zip(answers, records, strict=True)]
        try:
            return hosts.from_chief(lambda: self._numbers(self._call(_arguments(records, answers)), len(answers)))
        except UserError as error:
            raise RewardError(str(error)) from error.__cause__

    def _call(self, arguments: dict[str, list[Any]]) -> Any:
        assert self._function
        parameters = inspect.signature(self._function).parameters.values()
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            taken = {parameter.name for parameter in parameters if parameter.kind in _KEYWORDS}
        else:
            taken = set(arguments)
        try:
            result = self._function(**{name: values for name, values in arguments.items() if name in taken})
            return list(result) if inspect.isgenerator(result) else result
        except (Exception, SystemExit) as error:
            given = f" It can take {', '.join(arguments)}." * (not error.__traceback__.tb_next)  # type: ignore[union-attr]
            raise UserError(f"the reward {self.name} failed: {_cause(error)}.{given} Fix the function.") from error

    def _numbers(self, result: Any, count: int) -> list[float]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(values, list | tuple) and len(values) == count:
            values = [x.tolist() if hasattr(x, "tolist") else x for x in values]
            if not (wrong := [x for x in values if not (isinstance(x, int | float) and abs(x) < math.sqrt(3e38))]):
                return list(map(float, values))
            result = f"{reprlib.repr(wrong[0])} for an answer"
        else:
            what = counted(len(values), "value") if isinstance(values, list | tuple) else reprlib.repr(result)
            result = f"{what} for {counted(count, 'answer')}"
        raise UserError(f"the reward {self.name} gave {result}. Make it return a list with a finite number for each.")


def _function_in(file: Path, name: str) -> Callable[..., Any]:
    """Read afresh each time. As beside a gin file, the modules beside it can be imported."""
    module = sys.modules["reloom_reward"] = types.ModuleType("reloom_reward")
    module.__file__ = str(file)
    sys.path.extend({str(file.resolve().parent)} - set(sys.path))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"importing the reward's file {file} failed: {_cause(error)}. Fix the file.") from error
    if not callable(function := getattr(module, name, None)):
        own = [key for key, x in vars(module).items() if getattr(x, "__module__", None) == module.__name__]
        raise UserError(f"{file} has no function {name}. Give -reward one that it has: {', '.join(own) or 'none'}.")
    return function


def _cause(error: BaseException) -> str:
    """With the place in the user's own file."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}{place}"


def _arguments(records: Sequence[RatedExample], answers: Sequence[Completed]) -> dict[str, list[Any]]:
    """As TRL gives them: a list for each keyword, in which prompts and completions are turns if the data's were."""
    prompts, completions = list[Any](), list[Any]()
    for record, answer in zip(records, answers, strict=True):
        turns = [{"role": turn.role, "content": turn.content, **turn.fields} for turn in record.prompt]
        prompts.append(turns if record.is_chat else turns[-1]["content"])
        completions.append([{"role": "assistant", "content": answer.text}] if record.is_chat else answer.text)
    own = {"prompts": prompts, "completions": completions, "completion_ids": [list(x.ids) for x in answers]}
    names = dict.fromkeys(name for record in records for name in record.columns if name not in own)
    return own | {name: [record.columns.get(name) for record in records] for name in names}


def complete(
    loaded: LoadedModel, cache: TokenCache, asked: Sequence[tuple[int, Sequence[Sampling]]], length: int, slots: int
) -> list[Completed]:
    """Answers each example once for each of its samplings, within `length` tokens. Hosts share the examples out.

    Jobs start together and keep their rows, so no bit depends on the clock.
    """
    engine, share = Engine(loaded, slots, shrinks=False), -(-len(asked) // hosts.host_count())
    waiting, jobs = list(asked[hosts.host_index() * share :][:share]), []
    while waiting:
        while waiting and engine.free_slots >= len(waiting[0][1]):
            example, samplings = waiting.pop(0)
            prompt = engine.open(TokenIds(fitted_prompt(cache, example, length + 1 - samplings[0].max_tokens)))
            jobs += [(example, prompt.window.tokens, engine.submit(prompt, sampling)) for sampling in samplings]
        while engine.active:
            engine.step()
    own = [(example, prompt, job.tokens + job.ending, job.text, not job.ending) for example, prompt, job in jobs]
    return [Completed(*fields) for part in hosts.exchange(own) for fields in part]


def greedy_rewards(
    loaded: LoadedModel, cache: TokenCache, examples: Sequence[int], reward: Reward, length: int, most: int, slots: int
) -> list[float]:
    """Of the likeliest answer to each, of `most` tokens at most."""
    asked = [(example, [Sampling(max_tokens=most, temperature=0)]) for example in examples]
    return reward(cache, complete(loaded, cache, asked, length, slots))
