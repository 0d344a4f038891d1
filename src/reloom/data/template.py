"""Templates turn examples and prompts into ids. Training, generation and exports all go through a model's own."""

from typing import Any

from reloom.data.templates.base import Template
from reloom.data.templates.plain import PlainTemplate
from reloom.data.tokenizer import Tokenizer
from reloom.errors import UserError

_FORMATS = {template.FORMAT: template for template in (PlainTemplate,)}


def plain_template(kind: str, tokenizer: Tokenizer) -> Template:
    """The template of every model stored in format version 1. `kind` is 'pairs' or 'text'."""
    return PlainTemplate(tokenizer, kind)


def template_from_json(stored: Any, tokenizer: Tokenizer) -> Template:
    try:
        fields = dict(stored)
        return _FORMATS[fields.pop("format")](tokenizer, **fields)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"the stored template is damaged, or was written by a newer Reloom ({error}). Restore it, or upgrade."
        ) from None
