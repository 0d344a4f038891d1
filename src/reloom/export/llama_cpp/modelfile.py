"""Ollama's Modelfile. Its templates are Go's, so the wording is read off conversations that the Jinja renders."""

import json
import re
from collections.abc import Mapping

from reloom.data.template import Template
from reloom.data.templates.sandbox import TemplateError, render
from reloom.export.llama_cpp.chat_template import adds_start, chat_template
from reloom.export.llama_cpp.vocabulary import Vocabulary

_PLACE = "Reloom0turn0here"
_GO = (
    "{{ if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(opening)s{{ end }}"
    "{{ range $i, $turn := .Messages }}{{ $left := len (slice $.Messages $i) }}{{ if %(is_kept)s }}"
    "{{ if eq .Role `user` }}{{ .Content }}{{ if gt $left 1 }}%(after_user)s{{ else }}%(asking)s{{ end }}"
    "{{ else if eq .Role `assistant` }}{{ .Content }}{{ if gt $left 1 }}%(after_answer)s{{ end }}"
    "{{ end }}{{ end }}{{ end }}"
)


def modelfile(model_file: str, template: Template, vocabulary: Vocabulary, parameters: Mapping[str, float]) -> str:
    lines = [f"FROM ./{model_file}", f'TEMPLATE """{_go_template(template, vocabulary)}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    # The format has no escapes. Ollama also stops at the file's end ids, so an odd spelling can be left out.
    stops = (vocabulary.tokens[end] for end in template.end_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _go_template(template: Template, vocabulary: Vocabulary) -> str:
    jinja = chat_template(template.with_history(None), vocabulary)
    start = vocabulary.tokens[template.tokenizer.special.start] * adds_start(template)  # Ollama adds it too.

    def between(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _PLACE} for role in roles]
        text = render(jinja, {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None})
        if text.count(_PLACE) != len(roles):
            raise TemplateError("it drops or repeats a turn")
        return [_go_text(part) for part in text.removeprefix(start).split(_PLACE)]

    names = ("opening", "after_user", "after_answer", "asking")
    parts = dict(zip(names, between("user", "assistant", "user"), strict=True))
    try:
        parts["before_system"], parts["after_system"], _ = between("system", "user")
    except TemplateError:  # The model has no system turn, so that text opens the first question.
        parts["before_system"], parts["after_system"] = parts["opening"], _go_text("\n\n")
    if (history := template.history) is None:
        return _GO % (parts | {"is_kept": "true"})
    # With roles, what is kept starts with a question.
    return _GO % (parts | {"is_kept": f"le $left {history + 1 - history % 2 * template.has_roles}"})


def _go_text(text: str) -> str:
    """A quoted string, so that nothing in the text can end the template or act in it."""
    quoted = json.dumps(text, ensure_ascii=False)
    quoted = re.sub(r"\\(.)", lambda escape: r"\x22" if escape[1] == '"' else escape[0], quoted)
    return f"{{{{ {quoted} }}}}" if text else ""
