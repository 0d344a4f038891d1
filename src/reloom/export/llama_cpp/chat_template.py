"""The Jinja with which llama.cpp frames a conversation as Reloom does."""

from reloom.data.examples import Message
from reloom.data.template import Template
from reloom.data.templates.base import jinja_text
from reloom.data.templates.chat import ChatTemplate
from reloom.export.llama_cpp.vocabulary import Vocabulary

_DATE = "26 Jul 2024"  # The day on which Reloom renders every template.
# What `generation.history.within_history` does.
_FORGETTING = (
    "{% set kept = namespace(first=-1, start=-1) %}{% for message in messages %}"
    "{% if kept.first < 0 %}{% if message['role'] != 'system' %}"
    "{% set kept.first = loop.index0 %}{% set kept.start = loop.index0 %}{% endif %}"
    "{% elif kept.start < (messages | length) - 1 - HISTORY and (ANYWHERE or message['role'] == 'user') %}"
    "{% set kept.start = loop.index0 %}{% endif %}{% endfor %}"
    "{% if kept.start > kept.first %}{% set messages = messages[:kept.first] + messages[kept.start:] %}{% endif %}"
)
# llama.cpp learns how to parse an answer by rendering an empty one. If the markers vanish with its text, it takes them
# for part of every answer, and shows the end token.
_FILLING = (
    "{% if not add_generation_prompt and messages[-1]['role'] == 'assistant' and not messages[-1]['content'] %}"
    "{% set messages = messages[:-1] + [{'role': 'assistant', 'content': '.'}] %}{% endif %}"
)


def chat_template(template: Template, vocabulary: Vocabulary) -> str:
    source = template.jinja(vocabulary.tokens.__getitem__)
    if template.history is not None:
        anywhere = "false" if template.has_roles else "true"
        source = _FORGETTING.replace("HISTORY", str(template.history)).replace("ANYWHERE", anywhere) + source
    if isinstance(template, ChatTemplate):  # llama.cpp has values of its own for these.
        values = {name: jinja_text(text) for name, text in (template.tokens | {"date_string": _DATE}).items()}
        values |= {} if template.thinks else {"enable_thinking": "false"}
        return "".join(f"{{% set {name} = {value} %}}" for name, value in values.items() if name in source) + source
    source = _FILLING + source
    # A symbol's token is spelt as the text that it stands for, but a prompt may hold either.
    symbols = sorted(template.tokenizer.symbols.items(), key=lambda pair: -len(pair[0]))
    if replacing := "".join(f" | replace({jinja_text(s)}, {jinja_text(text)})" for s, text in symbols if s != text):
        return f"{{% set prompt %}}{source}{{% endset %}}{{{{ prompt{replacing} }}}}"
    return source


def adds_start(template: Template) -> bool:
    """Whether llama.cpp is to put the start id before every prompt. It then takes one off what the template writes."""
    tokenizer = template.tokenizer
    return tokenizer.starts_text_prompts and template.frame([Message("user", "x")]).ids[0] == tokenizer.special.start
