"""One prompt on its way to a completion, with its text and its log probabilities."""

import codecs
import dataclasses
import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from reloom.data.examples import Prompt
from reloom.data.templates import Template
from reloom.errors import UserError
from reloom.generation.constraints import constrained, parser_for
from reloom.generation.prompts import EncodedPrompt, open_prompt
from reloom.generation.replies import Reply, ReplyParser
from reloom.generation.sampling import Adjustments, Ranking, SamplingParams
from reloom.generation.settings import Sampling, require_known_ids
from reloom.store.loading import LoadedModel

_LOWEST = -9999.0  # JSON has no infinity.


@dataclasses.dataclass(frozen=True)
class TokenLogprob:
    token: int
    text: str
    logprob: float | None  # None for the first token of a prompt.
    top: tuple["TokenLogprob", ...] = ()  # The likeliest tokens in its place, in descending order.

    @classmethod
    def unscored(cls, template: Template, token: int) -> "TokenLogprob":
        return cls(token, template.spelt([token]), None)


class Job:
    """The engine gives it tokens, and it keeps the window, the text and what sampling needs."""

    def __init__(self, loaded: LoadedModel, prompt: Prompt | EncodedPrompt, sampling: Sampling) -> None:
        encoded = prompt if isinstance(prompt, EncodedPrompt) else open_prompt(loaded, prompt)
        require_known_ids("logit_bias", sampling.logit_bias, loaded.model.vocab_size)
        if sampling.scores_prompt:
            _require_scorable(loaded, encoded)
        self._encoded = encoded = constrained(loaded.template, encoded, sampling)
        self._matcher = encoded.constraint.start.copy() if encoded.constraint else None
        self._template, self._ends = loaded.template, loaded.template.end_ids
        self.window = encoded.window.copy()
        self.prompt = encoded.text
        self.sampling = sampling
        self.prompt_tokens = len(self.window)  # As the model sees it: framed, and cut if it was too long.
        self.prompt_was_cut = self.window.was_cut
        self.reused_tokens = 0  # Of those, how many came from the prefix cache.
        self.tokens: list[int] = []  # The new ids, without the end token.
        self.ending: list[int] = []  # That token, once it has come.
        self.logprobs: list[TokenLogprob] = []  # If asked for: an echoed prompt's, the new ids' and the end token's.
        self.text = ""
        self.finish_reason: str | None = None
        self.failure = ""  # Why its constraint could not be met, if that ended it.
        self.awaits_scores = sampling.scores_prompt
        self._echo = self.prompt if sampling.echo else ""
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._seen = np.zeros(loaded.model.vocab_size, bool)
        self._seen[self.window.tokens] = True
        self._seen[list(self._ends)] = False  # Where one also frames the prompt, that is no repetition.
        constraint, drops_space = encoded.constraint, loaded.tokenizer.adds_space and encoded.begins_a_text
        # A stop string would cut a constrained answer, or a call, into one that does not fit.
        stops = () if constraint and not constraint.is_free else sampling.stop
        self._stream = TextStream(stops, drops_space, constraint.form.trigger if constraint and constraint.form else "")

    @property
    def params(self) -> tuple[SamplingParams, Adjustments]:
        adjustments = Adjustments.of(self.sampling, self.tokens, len(self._seen))
        params = SamplingParams.of(self.sampling, self._seed, len(self.tokens), self._seen)
        if self._matcher is None:
            return params, adjustments
        allowed = self._matcher.allowed
        if np.count_nonzero(allowed) == np.count_nonzero(allowed[list(self._ends)]):  # Nothing but the end can follow.
            params = params._replace(min_tokens=np.int32(0))
        return params, adjustments._replace(bias=np.where(allowed, adjustments.bias, np.float32(-np.inf)))

    @property
    def stride(self) -> int:
        """How many tokens may be chosen with one value of `params`."""
        return 1 if self._matcher else self.sampling.max_tokens

    @property
    def parser(self) -> ReplyParser | None:
        """A new one, if the text may hold more than what its constraint describes."""
        return parser_for(self._encoded) if self._matcher and not self.sampling.echo else None

    @property
    def answer(self) -> Reply:
        """The text, with any reasoning and calls apart if it is constrained."""
        return parser.whole(self.text) if (parser := self.parser) else Reply("", self.text, [])

    @property
    def room(self) -> int:
        """How many tokens it can take before it ends or its window slides."""
        return min(self.window.room, self.sampling.max_tokens - len(self.tokens))

    def scored(self, ranking: Ranking) -> list[TokenLogprob]:
        entries, count = [], 1 + (self.sampling.logprobs or 0)
        logprobs = np.nan_to_num(ranking.logprobs[:, :count], nan=_LOWEST, neginf=_LOWEST)
        for ids, values in zip(ranking.ids[:, :count].tolist(), logprobs.tolist(), strict=True):
            own, *top = (TokenLogprob(i, self._template.spelt([i]), x) for i, x in zip(ids, values, strict=True))
            entries.append(dataclasses.replace(own, top=tuple(x for x in top if not self._is_banned(x))))
        return entries

    def _is_banned(self, entry: TokenLogprob) -> bool:
        return self._matcher is not None and entry.logprob == _LOWEST

    def take_scores(self, scores: list[TokenLogprob]) -> None:
        """`scores` has each token of the window but the first. Those of the framing are left out."""
        if places := self.window.context_places:
            first = TokenLogprob.unscored(self._template, self.window.tokens[places.start])
            self.logprobs += [first, *scores[places.start : places.stop - 1]]
        self.awaits_scores = False

    def take(self, tokens: Iterable[int], ranking: Ranking | None = None) -> str:
        """Adds tokens until one finishes the job, and returns the text that they release."""
        released, self._echo = self._echo, ""
        scores = self.scored(ranking) if ranking and self.sampling.logprobs is not None else []
        for index, token in enumerate(tokens):
            self.logprobs += scores[index : index + 1]
            if token in self._ends:
                self.ending = [token]
            else:
                self.tokens.append(token)
                self.window.append(token)
                self._seen[token] = True
                released += self._stream.push(self._template.tokenizer.token_bytes(token))
            if self._matcher:
                self._matcher.take(token)
                self.failure = self._matcher.failure
            if token in self._ends or self._stream.stopped or (self._matcher and self._matcher.is_over):
                self.finish_reason = "length" if self.failure else "stop"
                break
        if not self.finish_reason and len(self.tokens) == self.sampling.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            released += self._stream.finish()
        self.text += released
        return released


class TextStream:
    """Holds back a character until it is whole, and the start of a stop string until it turns out not to be one."""

    def __init__(self, stops: Sequence[str] = (), drop_first_space: bool = False, until: str = "") -> None:
        """No stop string counts from where `until` is written."""
        self._stops, self._until = stops, until
        self._drop_space = drop_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, piece: bytes) -> str:
        """The text that `piece` releases. Once a stop string is whole, `stopped` is set and the text ends before it."""
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece)
        spared = self._start_of_until(text)
        found = [(start + len(stop), start) for stop in self._stops if 0 <= (start := text.find(stop)) < spared]
        if found:  # The first to end wins, so that the result does not depend on where tokens divide the text.
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        if self._until and self._until in text:
            self._stops = ()
        safe = min(self._safe_length(text), spared) if self._stops else len(text)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """What was held back in vain. An unfinished last character is dropped."""
        held, self._held = self._held, ""
        return held

    def _safe_length(self, text: str) -> int:
        starts = range(len(text))
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))

    def _start_of_until(self, text: str) -> int:
        """Where it is, or may be about to be."""
        starts = range(len(text) if self._until else 0)
        return next((at for at in starts if self._until.startswith(text[at : at + len(self._until)])), len(text))


def _require_scorable(loaded: LoadedModel, encoded: EncodedPrompt) -> None:
    if loaded.model.has_encoder:
        raise UserError("an encoder sees all of its prompt at once, so it gives it no logprobs. Leave out echo.")
    if encoded.window.was_cut:
        size = loaded.model.max_len
        raise UserError(
            f"echo with logprobs needs the whole prompt in the model's window of {size} tokens, and this one is "
            f"longer. Shorten it; in lm-evaluation-harness, add max_length={size + 1} to the model's arguments."
        )
