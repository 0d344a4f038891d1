"""The tokenizer routes, in the shapes that lm-evaluation-harness knows from vLLM."""

import re
from typing import Annotated, Any

from pydantic import Field

from reloom.data.templates.base import jinja_text
from reloom.data.templates.chat import ChatTemplate
from reloom.generation.settings import require_known_ids
from reloom.serving.requests import JsonObject, blaming
from reloom.serving.served import Served


class TokenizeBody(JsonObject):
    prompt: str
    add_special_tokens: bool | None = None


class DetokenizeBody(JsonObject):
    tokens: Annotated[list[int], Field(fail_fast=True)]


class Tokenizing:
    """Here alone a control token's name stands for that token, so that a client can do its own framing."""

    def __init__(self, served: Served) -> None:
        self._served, self._tokenizer = served, served.template.tokenizer
        template, name, special = served.template, self._tokenizer.token_name, self._tokenizer.special
        control = {token: name(token) for token in (*self._tokenizer.control_ids, *special)}
        self._control = {text: token for token, text in control.items() if text != f"<{token}>"}  # Some have no name.
        self._names = re.compile(f"({'|'.join(map(re.escape, sorted(self._control, key=len, reverse=True)))})")
        tokens = template.tokens if isinstance(template, ChatTemplate) else {}
        # The harness gives a template its messages and nothing else.
        preamble = "".join(f"{{% set {key} = {jinja_text(text)} %}}" for key, text in tokens.items())
        self.info = {
            "bos_token": name(special.start),
            "eos_token": name(special.end),
            "pad_token": name(special.pad),
            "chat_template": preamble + template.jinja(name),
            "model_max_length": served.max_length,
        }

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        tokenizer, parts = self._tokenizer, self._names.split(body.prompt)
        first, *texts = tokenizer.encode_batch(parts[::2])
        tokens = [tokenizer.special.start] if body.add_special_tokens and tokenizer.starts_text_prompts else []
        tokens += first.tolist()
        for name, ids in zip(parts[1::2], texts, strict=True):
            tokens += [self._control[name], *ids.tolist()]
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._served.max_length}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        with blaming("tokens"):
            require_known_ids("tokens", body.tokens, self._tokenizer.vocab_size)
        return {"prompt": self._served.template.spelt(body.tokens)}
