"""One prompt on its way to a completion."""

import secrets
from collections.abc import Iterable

import numpy as np

from reloom.data.examples import Prompt
from reloom.errors import UserError
from reloom.generation.logprobs import TokenLogprob, logprobs_of
from reloom.generation.opening import Opening, open_prompt
from reloom.generation.sampling import Adjustments, SamplingParams
from reloom.generation.settings import Sampling, require_known_ids
from reloom.generation.text import TextStream
from reloom.store.loading import LoadedModel


class Job:
    def __init__(self, loaded: LoadedModel, prompt: Prompt | Opening, sampling: Sampling) -> None:
        opening = prompt if isinstance(prompt, Opening) else open_prompt(loaded, prompt)
        require_known_ids("logit_bias", sampling.logit_bias, loaded.model.vocab_size)
        if sampling.scores_prompt:
            _require_scorable(loaded, opening)
        self._template, self._ends = loaded.template, loaded.template.end_ids
        self.window = opening.window.copy()
        self.prompt = opening.text
        self.sampling = sampling
        self.prompt_tokens = len(self.window)  # As the model sees it: framed, and cut if it was too long.
        self.prompt_was_cut = self.window.was_cut
        self.reused_tokens = 0  # Of those, how many came from the prefix cache.
        self.tokens: list[int] = []  # The new ids, without the end token.
        self.logprobs: list[TokenLogprob] = []  # If asked for: an echoed prompt's, the new ids' and the end token's.
        self.text = ""
        self.finish_reason: str | None = None
        self.awaits_scores = sampling.scores_prompt
        self._echo = self.prompt if sampling.echo else ""
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._seen = np.zeros(loaded.model.vocab_size, bool)
        self._seen[self.window.tokens] = True
        self._seen[list(self._ends)] = False  # Where one also frames the prompt, that is no repetition.
        self._stream = TextStream(sampling.stop, drop_first_space=loaded.tokenizer.adds_space and opening.begins_a_text)

    @property
    def params(self) -> SamplingParams:
        return SamplingParams.of(self.sampling, self._seed, len(self.tokens), self._seen)

    rules = params  # Its earlier public name.

    @property
    def adjustments(self) -> Adjustments | None:
        return Adjustments.of(self.sampling, self.tokens, len(self._seen)) if self.sampling.adjusts else None

    @property
    def needs_logits(self) -> bool:
        """If so, it takes one token at a time."""
        return self.sampling.adjusts or self.sampling.logprobs is not None

    @property
    def room(self) -> int:
        """How many tokens it can take before it ends or its window slides."""
        return min(self.window.room, self.sampling.max_tokens - len(self.tokens))

    def scored(self, logits: np.ndarray, tokens: list[int]) -> list[TokenLogprob]:
        return logprobs_of(self._template, logits, tokens, self.sampling.logprobs or 0)

    def take_scores(self, scores: list[TokenLogprob]) -> None:
        """`scores` has each token of the window but the first. Those of the framing are left out."""
        if places := self.window.context_places:
            first = TokenLogprob.unscored(self._template, self.window.tokens[places.start])
            self.logprobs += [first, *scores[places.start : places.stop - 1]]
        self.awaits_scores = False

    def take(self, tokens: Iterable[int], logits: np.ndarray | None = None) -> str:
        """Adds tokens until one finishes the job, and returns the text that they release."""
        released, self._echo = self._echo, ""
        for token in tokens:
            if logits is not None and self.sampling.logprobs is not None:
                self.logprobs += self.scored(logits[None], [token])
            if token not in self._ends:
                self.tokens.append(token)
                self.window.append(token)
                self._seen[token] = True
                released += self._stream.push(self._template.tokenizer.token_bytes(token))
            if token in self._ends or self._stream.stopped:
                self.finish_reason = "stop"
                break
        if not self.finish_reason and len(self.tokens) == self.sampling.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            released += self._stream.finish()
        self.text += released
        return released


def _require_scorable(loaded: LoadedModel, opening: Opening) -> None:
    if loaded.model.has_encoder:
        raise UserError("an encoder sees all of its prompt at once, so it gives it no logprobs. Leave out echo.")
    if opening.window.was_cut:
        size = loaded.model.max_len
        raise UserError(
            f"echo with logprobs needs the whole prompt in the model's window of {size} tokens, and this one is "
            f"longer. Shorten it; in lm-evaluation-harness, add max_length={size + 1} to the model's arguments."
        )
