"""Tiny Hugging Face tokenizers, with model-written chat templates that behave as five families' do."""

import functools
import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from reloom.data.pretrained import read_pretrained

_TEXTS = [f"the weaver {n} wove\n\n\nquick  brown threads for the user, assistant and model." for n in range(40)]

LLAMA3 = """{{ bos_token }}
{%- set day = date_string if date_string is defined else strftime_now('%d %b %Y') %}
{%- set opens = messages[0].role == 'system' %}
{%- macro head(name) %}<|start_header_id|>{{ name }}<|end_header_id|>{{ '\n\n' }}{% endmacro %}
{{- head('system') ~ 'Day: ' ~ day ~ '\n\n' ~ (messages[0].content | trim if opens else '') ~ '<|eot_id|>' }}
{%- for turn in messages %}
    {%- if loop.first and opens %}{% continue %}{% endif %}
    {{- head(turn.role) ~ (turn.content | tojson if turn.role == 'tool' else turn.content | trim) ~ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""

QWEN2 = """{% if messages[0].role != 'system' %}
<|im_start|>system
You are a loom.<|im_end|>
{% endif %}
{% for turn in messages %}
    {% if turn.role == 'tool' %}
<|im_start|>user
<tool_response>{{ turn.content }}</tool_response><|im_end|>
    {% else %}
<|im_start|>{{ turn.role }}
{% generation %}{{ turn.content }}{% endgeneration %}<|im_end|>
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""

QWEN3 = r"""{%- for turn in messages %}
    {%- set text = turn.content %}
    {%- if turn.role == 'assistant' %}
        {%- set thought = '' %}
        {%- if '</think>' in text %}
            {%- set thought = text.split('</think>')[0].split('<think>')[-1].strip('\n') %}
            {%- set text = text.split('</think>')[-1].lstrip('\n') %}
        {%- endif %}
        {%- if loop.last %}{% set text = '<think>\n' + thought + '\n</think>\n\n' + text.lstrip('\n') %}{% endif %}
    {%- endif %}
    {{- '<|im_start|>' + turn.role + '\n' + text + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

GEMMA3 = r"""{{ bos_token }}
{%- set opens = messages[0].role == 'system' %}
{%- for turn in messages[1 if opens else 0:] %}
    {%- set side = loop.index0 % 2 %}
    {%- if turn.role != ['user', 'assistant'][side] %}{{ raise_exception('Speakers must take turns') }}{% endif %}
    {{- '<start_of_turn>' + ['user', 'model'][side] + '\n' }}
    {{- (messages[0].content + '\n\n' if opens and loop.first else '') + turn.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

R1 = r"""{%- for turn in messages %}
    {%- if turn.role == 'assistant' %}{{ '<|im_start|>' + turn.content.split('</think>')[-1] + '<|im_end|>' }}
    {%- else %}{{ turn.role + ':' + turn.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|><think>\n' }}{% endif %}"""

_CHATML = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
# The template, and the special tokens: first the tokenizer's end, then the turn's end.
STYLES = {
    "llama3": (LLAMA3, ["<|end_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<bos>"]),
    "qwen2": (QWEN2, _CHATML),
    "qwen3": (QWEN3, _CHATML),
    "gemma3": (GEMMA3, ["<eos>", "<end_of_turn>", "<start_of_turn>", "<bos>"]),
    "base": (None, _CHATML),
}


def _byte_level():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_TEXTS, trainer)
    return tokenizer


def _byte_fallback():
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("\n", "\n"), ("e", "r")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁\nabcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("\n", "\n\n", "<b>")])
    return tokenizer


@functools.cache
def model_files(style):
    source, special = STYLES[style]
    tokenizer = _byte_fallback() if style == "gemma3" else _byte_level()
    tokenizer.add_special_tokens(special)
    if style.startswith("qwen"):
        tokenizer.add_tokens(["<think>", "</think>", "<tool_response>", "</tool_response>"])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[0], "chat_template": source}
    if "<bos>" in special:
        settings["bos_token"] = "<bos>"
        opening = [("<bos>", tokenizer.token_to_id("<bos>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=opening)
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(settings).encode()}


@functools.cache
def styled_template(style):
    return read_pretrained(model_files(style))
