"""GGUF exports against the real llama.cpp: logits, token ids, framing and greedy answers."""

import dataclasses
import functools
import json
import random

import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

import reloom
from reloom.data.examples import as_messages
from reloom.data.options import TokenizerOptions
from reloom.data.pretrained import read_pretrained
from reloom.data.templates import plain_template
from reloom.data.templates.chat import worded_template
from reloom.data.templates.plain import RoleTemplate
from reloom.data.tokenizer import SentencePieceTokenizer, train_tokenizer
from reloom.formats import checking
from reloom.formats.vocabulary import gguf_vocabulary
from reloom.generation.prompts import within_history
from tests.data.chat_styles import STYLES, model_files, styled_template
from tests.data.test_tool_calls import called, openai
from tests.formats.llama_server import FLOAT32, serving
from tests.formats.samples import (
    TEXTS,
    byte_level_tokenizer,
    command,
    export,
    family_bundle,
    foreign_model,
    restyled,
    tokenizer,
)

pytestmark = pytest.mark.integration

SCRIPTS = [
    "It's 12345 o'clock,  WE'LL see\tthe weaver...\n\n\n  <b>quick</b> <0x41> <end> <sep> ",
    "안녕하세요, 오늘 날씨가 좋네요",
    "Привет, naïve Ｗｉｄｅ 漢字かな مرحبا हिन्दी 🙂",
    " /n/b the\r\n threads \\ 'quoted' {{ 1 }}",
]
ROLES = ("user", "assistant")
TURNS = [{"role": ROLES[index % 2], "content": text} for index, text in enumerate([*SCRIPTS, "the weaver"])]
CONVERSATIONS = [TURNS[:1], TURNS[:3], [{"role": "system", "content": "Be brief."}, *TURNS]]
SYSTEM = 'Weave \'well\' """ \\ 안녕 🙂\n{{ 1 }} {% if %}'
LONG = "data.max_length = 768\n"
YARN = "{'kind': 'yarn', 'factor': 4, 'original_max_len': 24, 'attention_factor': 1.3}"
LORA = "lora.rank = 2\nlora.alpha = 1"
UNGATED = "block.activation = 'squared_relu'\nblock.bias = False\n"

# llama.cpp's name, our family, more bindings, and the tolerance. Its GELU is a table of float16.
SHAPES = {
    "llama": ("llama", "llama", "Llama.attention_bias = True\nLlama.mlp_bias = True\nLlama.query_scalar = 3", 1e-4),
    "qwen2": ("qwen2", "qwen2", "Qwen2.rope_scaling = {'kind': 'linear', 'factor': 3}\n" + LORA, 1e-4),
    "qwen2 as llama": ("llama", "qwen2", "sizes.d_head = 10", 1e-4),
    "qwen3": ("qwen3", "qwen3", "Qwen3.sliding_layers = []\nQwen3.norm_eps = 0.01\nQwen3.rope_scaling = " + YARN, 1e-4),
    "phi3": ("phi3", "phi3", "", 1e-4),
    "qwen35": ("qwen35", "qwen35", "", 1e-4),
    "gemma3": ("gemma3", "gemma3", "sizes.n_layers = 3\nGemma3.sliding_layers = [0, 2]\nsizes.d_head = 10", 5e-3),
    "arcee": ("arcee", "gpt2 as llama", UNGATED + "block.rope_scaling = {'kind': 'llama3', 'factor': 2}", 1e-4),
    "gptneox": ("gptneox", "gpt2 as llama", "block.norm = 'layer'\nblock.activation = 'gelu'", 5e-3),
    "gpt2": ("gpt2", "gpt2 as llama", "block.norm = 'layer'\nblock.activation = 'gelu'\nblock.rotary = False", 5e-3),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_architecture_gives_reloom_s_probabilities(shape, tmp_path):
    name, family, extra, tolerance = SHAPES[shape]
    loaded = reloom.load(family_bundle(tmp_path / "bundle", family, extra)).loaded
    out = export(tmp_path / "bundle", "gguf", tmp_path / "out", "-quantize", "f32")["out"]
    assert json.loads((tmp_path / "out" / "export.json").read_text())["architecture"] == name
    ids = np.random.default_rng(0).integers(0, 330, 24).tolist()
    with serving(out, *FLOAT32) as server:
        steered = {"logit_bias": [[tokenizer().encode("e")[0], 100]], "temperature": 0}  # It reports whole text only.
        answer = server.ask("/completion", prompt=ids, n_predict=1, n_probs=330, **steered)
    theirs = {token["id"]: token["logprob"] for token in answer["completion_probabilities"][0]["top_logprobs"]}
    ours = log_softmax(checking.full_pass(loaded, ids)[-1])
    np.testing.assert_allclose([theirs[token] for token in range(330)], ours, atol=tolerance, rtol=0)


@functools.cache
def own_tokenizer():
    symbols = {"/n": "\n", "/b": "/b"}
    return train_tokenizer([*TEXTS, *SCRIPTS[:2] * 9], TokenizerOptions(vocab_size=420, symbols=symbols))


def split_by(digits):
    letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    pattern = letters + rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


def spaced_tokenizer():
    lossless = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    return SentencePieceTokenizer(foreign_model(vocab_size=330, **lossless))


def split_as(name, pattern, **parts):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    template = restyled("qwen2", pre_tokenizer=split, **parts)
    assert gguf_vocabulary(template).keys["pre"] == name
    return template


def like_phi3():
    """Its control tokens swallow white space, and it has more end tokens than llama.cpp's three."""
    files = model_files("gemma3")
    changed = Tokenizer.from_str(
        json.dumps(json.loads(files["tokenizer.json"]) | {"added_tokens": [], "post_processor": None})
    )
    changed.normalizer = LLAMA2_SPACES
    changed.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    names = ["<bos>", "<eos>", "<end_of_turn>", "<start_of_turn>", "</s>", "<a>", "<c>", "<d>", "<e>"]
    changed.add_special_tokens([AddedToken(name, rstrip=True, normalized=False) for name in names])
    ends = json.dumps({"eos_token_id": list(map(changed.token_to_id, names[5:]))}).encode()
    return read_pretrained(files | {"tokenizer.json": changed.to_str().encode(), "generation_config.json": ends})


CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
SUFFIX, SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES
TEKKEN = f"{CASED % ('*', '+')}|{CASED % ('+', '*')}|" + r"\p{N}" + SIGNS
GPT4O = f"{CASED % ('*', '+')}{SUFFIX}?|{CASED % ('+', '*')}{SUFFIX}?|" + r"\p{N}{1,3}" + SIGNS
QWEN35 = SUFFIX + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACES
LLAMA2_SPACES = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
TEMPLATES = {
    "roles": lambda: RoleTemplate(own_tokenizer(), system=SYSTEM, sampling={"repetition_penalty": 1.5}),
    "pairs": lambda: plain_template("pairs", own_tokenizer()),
    "single pairs": lambda: plain_template("pairs", own_tokenizer()).with_history(0),
    "pairs with history": lambda: plain_template("pairs", own_tokenizer()).with_history(1),
    "text": lambda: plain_template("text", own_tokenizer()),
    "foreign pieces": lambda: RoleTemplate(spaced_tokenizer(), history=3, sampling={"top_k": 7}),
    "gpt2 pairs": lambda: plain_template("pairs", byte_level_tokenizer()),
    "gpt2 roles": lambda: worded_template(byte_level_tokenizer(), "pairs"),
    "llama2": lambda: restyled("gemma3", normalizer=LLAMA2_SPACES),
    "llama3": lambda: restyled("llama3", pre_tokenizer=split_by(r"\p{N}{1,3}"), ignore_merges=True),
    "qwen2": lambda: restyled("qwen2", pre_tokenizer=split_by(r"\p{N}")).with_system(SYSTEM),
    "qwen3": lambda: dataclasses.replace(styled_template("qwen3"), thinks=False),
    "gemma3": lambda: styled_template("gemma3").with_history(0),
    "gemma2": lambda: dataclasses.replace(styled_template("gemma3"), source=NO_SYSTEM + STYLES["gemma3"][0]),
    "phi3": like_phi3,
    "phi4": lambda: split_as("gpt-4o", GPT4O),
    "mistral": lambda: split_as("tekken", TEKKEN, ignore_merges=True),
    "qwen3.5": lambda: split_as("qwen35", QWEN35),
}


def assert_same_ids(server, template):
    vocabulary, chance = template.tokenizer, random.Random(0)
    pieces = [piece for token in range(vocabulary.vocab_size) if (piece := vocabulary.decode([token])).isprintable()]
    for text in (*SCRIPTS, *("".join(chance.choices(pieces, k=30)) for _ in range(20))):
        text = text.replace("/n", "\n").replace("▁", " ")  # Only the chat template spells out symbols.
        assert server.ids(text) == vocabulary.encode(text), text
    for messages in CONVERSATIONS:
        assert server.prompt_ids(messages) == template.frame(within_history(template, as_messages(messages))).ids


def assert_same_answers(server, model, questions):
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        shown = within_history(model.loaded.template, as_messages(messages))
        ours = model.chat(
            [{"role": turn.role, "content": turn.content} for turn in shown], temperature=0, max_tokens=12
        )
        theirs = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=12)
        choice = theirs["choices"][0]
        assert (choice["message"]["content"], choice["finish_reason"]) == (ours.text, ours.finish_reason)
        messages.append({"role": "assistant", "content": ours.text})


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_tokenizer_and_template_gives_reloom_s_ids(name, tmp_path):
    template = TEMPLATES[name]()
    bundle = family_bundle(tmp_path / "bundle", "qwen2", LONG + "sizes.n_layers = 1", template)
    with serving(export(bundle, "gguf", tmp_path / "out")["out"]) as server:
        assert_same_ids(server, template)
        for end in template.end_ids:
            ending = server.ask("/v1/chat/completions", messages=TURNS[:3], logit_bias=[[end, 100]])["choices"][0]
            assert (ending["message"]["content"], ending["finish_reason"]) == ("", "stop")
        defaults = server.get("/props").json()["default_generation_settings"]["params"]
    assert [defaults[name] for name in ("top_k", "top_p", "min_p")] == [template.sampling.get("top_k", 0), 1, 0]
    steps = ["penalties", "temperature", "top_k", "top_p", "min_p"]
    assert [step for step in defaults["samplers"] if step in steps] == steps


@pytest.mark.parametrize("name", ["roles", "qwen2", "gemma3"])
def test_tools_and_calls_in_the_built_in_form_give_reloom_s_ids(name, tmp_path):
    template = dataclasses.replace(TEMPLATES[name](), knows_tools=True, history=None)
    bundle = family_bundle(tmp_path / "bundle", "qwen2", LONG + "sizes.n_layers = 1", template)
    tools = [
        {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": {"type": "object"}}}
    ]
    messages = openai(called('{"day": 2}', "Wait."))["messages"][:-1]
    with serving(export(bundle, "gguf", tmp_path / "out")["out"]) as server:
        prompt = server.ask("/apply-template", messages=messages, tools=tools)["prompt"]
        assert server.ids(prompt, is_prompt=True) == template.frame(as_messages(messages, tools)).ids, prompt


@pytest.mark.parametrize("name", ["roles", "pairs", "single pairs", "text"])
def test_a_model_from_scratch_answers_in_llama_cpp_as_in_reloom(name, tmp_path):
    extra = LONG + "sizes.n_layers = 1\nQwen2.tied_head = False"
    bundle = family_bundle(tmp_path / "bundle", "qwen2", extra, TEMPLATES[name]())
    loaded = reloom.load(bundle).loaded
    head = np.array(loaded.weights["head.kernel"])
    # Like a trained model, it writes no control token and no part of a character.
    head[:, [token for token in range(420) if not loaded.tokenizer.decode([token]).strip("\ufffd")]] = 0
    model = reloom.Model(dataclasses.replace(loaded, weights=loaded.weights | {"head.kernel": head}), bundle)
    with serving(model.export(tmp_path / "out", format="gguf", quantize="f32")["out"], *FLOAT32) as server:
        assert_same_answers(server, model, SCRIPTS)


@pytest.mark.exhaustive
def test_smollm2_answers_in_llama_cpp_as_in_reloom(tmp_path):
    bundle = command("import", "-from", "HuggingFaceTB/SmolLM2-135M-Instruct", "-dir", tmp_path / "bundle")["dir"]
    model = reloom.load(bundle)
    with serving(model.export(tmp_path / "out", format="gguf", quantize="f32")["out"]) as server:
        assert_same_ids(server, model.loaded.template)
        assert_same_answers(server, model, ["What is the capital of France?", SCRIPTS[1], SCRIPTS[2]])
