"""One prompt on its way to a completion."""

import secrets
from collections.abc import Iterable

import numpy as np

from reloom.data.examples import Prompt
from reloom.generation.history import open_window
from reloom.generation.sampling import SamplingParams
from reloom.generation.settings import Sampling
from reloom.generation.text import TextStream
from reloom.store.loading import LoadedModel


class Job:
    def __init__(self, loaded: LoadedModel, prompt: Prompt, sampling: Sampling) -> None:
        self._tokenizer, self._ends = loaded.tokenizer, loaded.template.end_ids
        self.window = open_window(loaded, prompt)
        has_markers = loaded.template.has_roles and not isinstance(prompt, str)
        self.prompt = loaded.template.spelt(self.window.tokens) if has_markers else loaded.template.prompt_text(prompt)
        self.sampling = sampling
        self.prompt_tokens = len(self.window)  # As the model sees it: framed, and cut if it was too long.
        self.prompt_was_cut = self.window.was_cut
        self.tokens: list[int] = []  # The new ids, without the end token.
        self.text = ""
        self.finish_reason: str | None = None
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._seen = np.zeros(loaded.model.vocab_size, bool)
        self._seen[self.window.tokens] = True
        self._seen[list(self._ends)] = False  # Where one also frames the prompt, that is no repetition.
        begins_a_text = self.window.rules.keeps_response or loaded.kind == "pairs" or not self.prompt
        self._stream = TextStream(sampling.stop, drop_first_space=loaded.tokenizer.adds_space and begins_a_text)

    @property
    def params(self) -> SamplingParams:
        return SamplingParams.of(self.sampling, self._seed, len(self.tokens), self._seen)

    @property
    def room(self) -> int:
        """How many tokens it can take before it ends or its window slides."""
        return min(self.window.room, self.sampling.max_tokens - len(self.tokens))

    def take(self, tokens: Iterable[int]) -> str:
        """Adds tokens until one finishes the job, and returns the text that they release."""
        released = ""
        for token in tokens:
            if token not in self._ends:
                self.tokens.append(token)
                self.window.append(token)
                self._seen[token] = True
                released += self._stream.push(self._tokenizer.token_bytes(token))
            if token in self._ends or self._stream.stopped:
                self.finish_reason = "stop"
            elif len(self.tokens) == self.sampling.max_tokens:
                self.finish_reason = "length"
            if self.finish_reason:
                released += self._stream.finish()
                break
        self.text += released
        return released
