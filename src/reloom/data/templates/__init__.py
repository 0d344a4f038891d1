"""Templates turn examples and prompts into ids. Training, generation and exports all go through a model's own."""

import dataclasses
from typing import Any, NamedTuple

from reloom.data.templates.base import Template
from reloom.data.templates.chat import ChatTemplate, worded_template
from reloom.data.templates.plain import PlainTemplate, RoleTemplate
from reloom.data.tokenizer import Tokenizer
from reloom.data.tokenizer_json import JsonTokenizer
from reloom.errors import UserError

__all__ = ["Contents", "Template", "choose_template", "is_settled", "plain_template", "template_from_json"]

_FORMATS: dict[str, type[Template]] = {cls.FORMAT: cls for cls in (PlainTemplate, RoleTemplate, ChatTemplate)}


class Contents(NamedTuple):
    """What a corpus holds, as far as it decides the template."""

    answers: bool = False
    conversations: bool = False
    reasoning: bool = False  # Whether any answer shows its thinking.


def plain_template(kind: str, tokenizer: Tokenizer) -> Template:
    """`kind` is 'pairs' or 'text'."""
    return PlainTemplate(tokenizer, kind)


def template_from_json(stored: Any, tokenizer: Tokenizer) -> Template:
    try:
        fields = dict(stored)
        return _FORMATS[fields.pop("format")](tokenizer, **fields)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"the stored template is damaged, or was written by a newer Reloom ({error}). Restore it, or upgrade."
        ) from None


def is_settled(template: Template | None) -> bool:
    """Whether a model keeps this template whatever it trains on. One that has seen only text has none for answers."""
    if isinstance(template, ChatTemplate):
        return "enable_thinking" not in template.source
    return template is not None and (template.has_roles or template.kind == "pairs")


def choose_template(tokenizer: Tokenizer, given: Template | None, contents: Contents, system: str | None) -> Template:
    """For a new model, or one whose `given` template is not settled. `system` is as in `Template.with_system`."""
    if isinstance(given, ChatTemplate):
        # Training shows an empty block of thinking before such answers, so prompts must have one too.
        thinks = contents.reasoning if contents.answers else given.thinks
        chosen = dataclasses.replace(given, thinks=thinks)
        return (chosen.thinking() if contents.reasoning else chosen).with_system(system)
    sampling = given.sampling if given else {}
    plain = PlainTemplate(tokenizer, system=given.system if given else None, sampling=sampling).with_system(system)
    if not contents.conversations and not (contents.answers and plain.system):
        return plain
    roles = worded_template(tokenizer, "pairs") if isinstance(tokenizer, JsonTokenizer) else RoleTemplate(tokenizer)
    return dataclasses.replace(roles, system=plain.system, sampling=sampling)
