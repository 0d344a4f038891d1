"""Constrained decoding: llguidance says which tokens keep an answer within its choices, pattern, schema or tools."""

import dataclasses
import functools

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from reloom.data.templates import Template
from reloom.data.templates.forms import END_THINK, THINK, CallForm
from reloom.data.tokenizer import Tokenizer, require_unicode
from reloom.errors import UserError
from reloom.generation.grammars import LIMITS, Opening, follows_free_text, lark, reason
from reloom.generation.prompts import EncodedPrompt
from reloom.generation.replies import CallParser, ReasoningParser, ReplyParser
from reloom.generation.settings import Sampling
from reloom.generation.tools import calling

_TAG_TOKENS = 16  # At the end of a prompt, enough to hold a tag of reasoning.


class Matcher:
    """Follows one answer."""

    def __init__(self, matcher: LLMatcher, allowed: np.ndarray | None = None) -> None:
        self._matcher = matcher
        self.allowed = self._mask() if allowed is None else allowed  # For each id, whether it may come next.

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self.allowed)

    def take(self, *tokens: int) -> None:
        self._matcher.consume_tokens(list(tokens))
        self.allowed = self._mask()

    @property
    def failure(self) -> str:
        """Why no answer can be finished from here, if none can."""
        return reason(self._matcher.get_error()) if self._matcher.is_error() else ""

    @property
    def is_over(self) -> bool:
        """Whether it has failed, or the answer is whole and nothing can follow."""
        return self._matcher.is_stopped()

    def _mask(self) -> np.ndarray:
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0


@dataclasses.dataclass(frozen=True)
class Constraint:
    """Compiled for one prompt. Any number of jobs may share it."""

    start: Matcher  # It is only ever copied.
    form: CallForm | None  # None if there can be no call.
    is_free: bool  # Whether any text may be the answer, so that only calls are constrained.
    follows_text: bool
    is_thinking: bool
    is_answering: bool


def constrained(template: Template, prompt: EncodedPrompt, sampling: Sampling) -> EncodedPrompt:
    """The prompt with the constraint that `sampling` asks for, if any. It may be slow, and any thread may call it."""
    calls = calling(template, sampling)
    if not (calls or prompt.begun):
        sampling = sampling.with_stored_choices(template.choices)
    if prompt.constraint or not (calls or sampling.is_constrained):
        return prompt
    opening, tokenizer = _opening(template, prompt), template.tokenizer
    start = _compiled(vocabulary(tokenizer, template.end_ids), require_unicode(lark(sampling, calls, opening)))
    if start.failure:
        names = " or ".join(sampling.constraints + ["the tools"] * bool(calls))
        raise UserError(f"cannot enforce {names}: {start.failure}. Correct or simplify it.")
    if sampling.choices and tokenizer.symbols and not (calls or opening.is_thinking):
        start = _with_whole_choices(start, tokenizer, sampling.choices)
    if prompt.begun:
        start = start.copy()
        start.take(*prompt.begun)
        if start.failure:
            raise UserError("the answer that is to be continued does not fit the constraint. Change or remove one.")
    is_free = calls is not None and not (calls.is_required or sampling.is_constrained)
    constraint = Constraint(
        start,
        calls.form if calls else None,
        is_free,
        follows_free_text(sampling, calls),
        is_thinking=prompt.is_thinking if prompt.begun else opening.is_thinking,
        is_answering=bool(prompt.begun) or not (is_free or opening.may_think),
    )
    return dataclasses.replace(prompt, constraint=constraint)


def parser_for(prompt: EncodedPrompt) -> ReplyParser:
    if not (constraint := prompt.constraint):
        return ReplyParser(ReasoningParser(prompt.is_thinking, bool(prompt.begun)))
    calls = CallParser(constraint.form, constraint.follows_text) if constraint.form else None
    return ReplyParser(ReasoningParser(constraint.is_thinking, constraint.is_answering), calls)


def _opening(template: Template, prompt: EncodedPrompt) -> Opening:
    window = prompt.window
    drops_space = template.tokenizer.adds_space and (prompt.begins_a_text or bool(prompt.begun))
    if not (template.reasons and window.rules.keeps_response):
        return Opening(drops_space, False, False)
    ending = template.spelt(window.tokens[: window.prompt_length][-_TAG_TOKENS:]).rstrip()
    return Opening(drops_space, ending.endswith(THINK), not ending.endswith((THINK, END_THINK)))


@functools.lru_cache(maxsize=16)
def _compiled(tokens: LLTokenizer, grammar: str) -> Matcher:
    return Matcher(LLMatcher(tokens, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LIMITS))


@functools.lru_cache(maxsize=16)
def _with_whole_choices(start: Matcher, tokenizer: Tokenizer, choices: tuple[str, ...]) -> Matcher:
    """llguidance forces the tokens of a start that all choices share, which would rule out those that are one piece."""
    widened = start.copy()
    widened.allowed = start.allowed.copy()
    widened.allowed[[ids[0] for choice in choices if len(ids := tokenizer.encode(choice)) == 1]] = True
    return widened


@functools.lru_cache(maxsize=4)
def vocabulary(tokenizer: Tokenizer, ends: tuple[int, ...]) -> LLTokenizer:
    return _Vocabulary(tokenizer, ends).built


class _Vocabulary:
    """A tokenizer as llguidance takes it. Where only one text can follow, it is split as this tokenizer splits it."""

    def __init__(self, tokenizer: Tokenizer, ends: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        self._anchor = "\0" * tokenizer.adds_space  # It takes the added space.
        self._anchor_length = len(tokenizer.encode(self._anchor))
        pieces = list(map(tokenizer.token_bytes, range(tokenizer.vocab_size)))
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(pieces)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.eos_token_id, self.bos_token_id = ends[0], None
        self._splits_greedily = None
        self.built = LLTokenizer(TokenizerWrapper(self), eos_token=list(ends))
        self._splits_greedily = self.built.greedy_tokenize

    def __call__(self, encoded: bytes) -> list[int]:
        text = encoded.decode()
        ids = self._tokenizer.encode(self._anchor + text)[self._anchor_length :]
        is_exact = self._tokenizer.decode(ids) == text  # Some tokenizers normalise.
        return ids if is_exact or not self._splits_greedily else self._splits_greedily(text)
