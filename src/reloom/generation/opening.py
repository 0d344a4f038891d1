"""A prompt as the model will see it. Making one needs no engine, so a server does it beside the model's thread."""

import dataclasses
from typing import NamedTuple

from reloom.data.examples import Prompt
from reloom.data.templates.base import Frame
from reloom.generation.history import open_window
from reloom.generation.window import Window
from reloom.store.loading import LoadedModel


class TokenIds(NamedTuple):
    """A prompt that gets no framing."""

    ids: list[int]


@dataclasses.dataclass(frozen=True)
class Opening:
    window: Window
    text: str
    begins_a_text: bool  # Whether what is written is a text of its own, and not more of the prompt.

    def __len__(self) -> int:
        return len(self.window)


def open_prompt(loaded: LoadedModel, prompt: Prompt | TokenIds) -> Opening:
    template = loaded.template
    if isinstance(prompt, TokenIds):
        ids, has_ends = prompt.ids, loaded.model.has_encoder and len(prompt.ids) > 1  # Its decoder starts at the last.
        window = Window(loaded, Frame(ids[:1], ids[1:-1], ids[-1:]) if has_ends else Frame([], ids, []))
        return Opening(window, template.spelt(window.tokens), not loaded.tokenizer.token_bytes(ids[-1]))
    window = open_window(loaded, prompt)
    has_markers = template.has_roles and not isinstance(prompt, str)
    text = template.spelt(window.tokens) if has_markers else template.prompt_text(prompt)
    return Opening(window, text, window.rules.keeps_response or loaded.kind == "pairs" or not text)
