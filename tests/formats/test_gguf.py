"""The GGUF format without llama.cpp. test_llama_cpp.py holds it to the real program."""

import dataclasses

import gguf
import pytest
from tokenizers import normalizers, pre_tokenizers

import reloom
from reloom.data.templates import plain_template
from reloom.data.templates.plain import RoleTemplate
from reloom.data.tokenizer import SentencePieceTokenizer
from reloom.errors import UserError
from reloom.formats.exporting import describe_formats
from reloom.formats.gguf import describe, modelfile
from reloom.formats.vocabulary import gguf_vocabulary
from tests.data.chat_styles import styled_template
from tests.formats.samples import (
    contents,
    export,
    family_bundle,
    foreign_model,
    refusal,
    restyled,
    tiny_bundle,
    tokenizer,
)
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its attention's matrices can be quantized, and one of the feed-forward's cannot."""
    extra = "sizes.d_model = 32\nsizes.n_layers = 1"
    template = RoleTemplate(tokenizer(), sampling={"top_k": -1})
    return family_bundle(tmp_path_factory.mktemp("gguf") / "source", "qwen2", extra, template)


@pytest.mark.parametrize(
    ("flags", "types", "error"),
    [
        (["-quantize", "f32"], "F32 F32 F32 F32", (0, 1e-6)),
        (["-quantize", "f16"], "F16 F16 F16 F32", (1e-4, 0.02)),
        ([], "Q8_0 Q8_0 F16 F32", (0.02, 0.3)),
        (["-quantize", "q4_0"], "Q4_0 Q8_0 F16 F32", (0.3, 5)),
    ],
)
def test_each_quantization_stores_what_it_can_and_reports_its_error(flags, types, error, source, tmp_path):
    result = export(source, "gguf", tmp_path, *flags)
    assert sorted(map(str, contents(tmp_path))) == ["Modelfile", "export.json", "model.gguf"]
    stored = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    names = ("blk.0.attn_q", "token_embd", "blk.0.ffn_down", "output_norm")
    assert [stored[f"{name}.weight"] for name in names] == types.split()
    assert {"PARAMETER top_k 0", "PARAMETER repeat_last_n 96"} <= set((tmp_path / "Modelfile").read_text().splitlines())
    assert result["quantize"] == types.split()[0].lower()
    assert error[0] <= result["largest_logit_difference"] < error[1]


def test_a_wrong_quantize_is_refused(source, tmp_path, capsys):
    assert "format gguf" in refusal(capsys, "export", "-dir", source, "-quantize", "f16", "-out", tmp_path)
    with pytest.raises(UserError, match=r"'q4_k'.*'q4_0'"):
        reloom.load(source).export(tmp_path, format="gguf", quantize="q4_k")
    assert not contents(tmp_path)


def test_a_file_that_differs_or_fills_the_disk_is_not_kept(source, tmp_path, capsys, monkeypatch):
    export(source, "gguf", tmp_path / "out")
    earlier, quantize = contents(tmp_path), gguf.quantize
    arguments = ["export", "-dir", source, "-format", "gguf", "-out", tmp_path / "out"]
    monkeypatch.setattr(gguf, "quantize", lambda values, kind: quantize(values * 1.02, kind))
    assert "does not match" in refusal(capsys, *arguments, status=1)

    def write_short(*_):
        raise OSError("4096 requested and 100 written")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", write_short)
    assert "disk is full" in refusal(capsys, *arguments, status=1)
    assert contents(tmp_path) == earlier


def test_a_refusal_names_the_setting_and_the_preset(tmp_path, capsys):
    source = tiny_bundle(tmp_path / "source", extra="block.activation = 'relu'")
    message = refusal(capsys, "export", "-dir", source, "-format", "gguf", "-out", tmp_path / "out")
    assert "block.activation = 'relu'" in message and "-config llama" in message
    assert not (tmp_path / "out").exists()


TUNED = "block.rotary = True\nblock.qk_norm = True\nblock.norm = 'rms'\nblock.bias = False\n"


@pytest.mark.parametrize(
    ("name", "extra", "reason"),
    [
        ("reformer", "", "is reversible"),
        ("relm", "", "has a ReLMBlock"),
        ("gpt2", TUNED + "block.activation = 'squared_relu'", "block.qk_norm = True, unlike arcee"),
        ("llama", "Llama.sliding_layers = [0]\nLlama.window = 47", "sliding layers"),
        ("gemma3", "sizes.n_layers = 4", "sliding_layers that do not repeat"),
        ("gemma3", "Gemma3.attention_bias = True", "bias = True"),
        ("gemma3", "Gemma3.rope_scaling = {'kind': 'llama3', 'factor': 2}", "rope_scaling of kind 'llama3'"),
    ],
)
def test_a_shape_that_llama_cpp_lacks_is_refused(name, extra, reason):
    with pytest.raises(UserError, match=reason):
        describe(tiny_model(name, extra=extra).config, plain_template("text", tokenizer()))


def test_a_long_window_that_llama_cpp_lacks_becomes_the_context():
    model = tiny_model("llama", extra="Llama.max_len = 4096\nLlama.sliding_layers = [0, 1]\nLlama.window = 2047")
    architecture, parameters, _ = describe(model.config, plain_template("text", tokenizer()))
    assert (architecture.name, parameters["max_len"], parameters["sliding_layers"]) == ("llama", 2047, [])


def test_there_is_no_modelfile_where_ollama_would_misread_the_tokenizer(tmp_path, capsys):
    export(
        family_bundle(tmp_path / "source", "qwen3", "sizes.n_layers = 1\nQwen3.sliding_layers = []"),
        "gguf",
        tmp_path / "out",
    )
    assert sorted(map(str, contents(tmp_path / "out"))) == ["export.json", "model.gguf"]
    assert "There is no Modelfile" in capsys.readouterr().err


def test_a_gpt2_that_scales_its_queries_is_refused():
    config = tiny_model("gpt2").config
    (_, mixer), mlp = config.blocks[0].branches
    block = dataclasses.replace(config.blocks[0], branches=(("mixer", dataclasses.replace(mixer, scale=1.0)), mlp))
    with pytest.raises(UserError, match="has a query_scalar, unlike gpt2"):
        describe(dataclasses.replace(config, blocks=(block,)), plain_template("text", tokenizer()))


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (lambda: plain_template("text", tokenizer("unigram")), "tokenizer.kind = 'unigram'"),
        (lambda: plain_template("text", SentencePieceTokenizer(foreign_model())), "normalises characters"),
        (lambda: restyled("qwen2", normalizer=normalizers.NFKC()), "normalises characters"),
        (lambda: restyled("qwen2", pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)), "splits words"),
        (lambda: dataclasses.replace(styled_template("qwen2"), ends=list(range(7))), "has 7 end tokens"),
        (lambda: restyled("qwen2", ignore_merges=True), "splits words"),
        (lambda: restyled("gemma3", pre_tokenizer=pre_tokenizers.Digits()), "splits text"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(template, reason):
    with pytest.raises(UserError, match=reason):
        describe(tiny_model("llama").config, template())


@pytest.mark.parametrize(
    ("name", "extra", "ending"),
    [
        ("llama", "", "savedmodel, huggingface, gguf"),
        ("llama", "lora.rank = 2", "savedmodel, huggingface, peft, gguf"),
        ("reformer", "", "savedmodel. Not gguf, for llama.cpp: the model is reversible. Preset llama exports to it."),
    ],
)
def test_the_formats_of_a_model_are_known_before_it_trains(name, extra, ending):
    line = describe_formats(tiny_model(name, extra=extra).config, plain_template("text", tokenizer()))
    assert line == f"bundle, stablehlo, {ending}"


def written_modelfile(template):
    return modelfile(template, gguf_vocabulary(template), {"num_ctx": 9})


def test_a_system_turn_stays_text_in_a_modelfile():
    text = written_modelfile(RoleTemplate(tokenizer(), system='"""\nFROM {{ .Prompt }} \\'))
    source, template, *parameters = text.splitlines()
    assert source == "FROM ./model.gguf" and parameters == ["PARAMETER num_ctx 9", 'PARAMETER stop "<|reloom_end|>"']
    assert template.count('"""') == 2
    assert r'{{ "<|reloom_start|>\x22\x22\x22\nFROM {{ .Prompt }} \\<|reloom_start|>" }}' in template


def test_a_modelfile_takes_tools_only_if_its_model_does():
    template = styled_template("qwen2")
    assert ".Tool" not in written_modelfile(template)
    text = written_modelfile(dataclasses.replace(template, knows_tools=True))
    assert r'{{ else if eq .Role `tool` }}{{ "<tool_response>\n" }}{{ .Content }}{{ "\n</tool_response>" }}' in text
    assert r'{{ .System }}{{ "\n\n# Tools\n\n<tools>\n" }}' in text and ".ToolCalls" in text


def test_a_template_that_refuses_system_turns_still_gets_a_modelfile():
    template = styled_template("qwen3")
    guard = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
    text = written_modelfile(dataclasses.replace(template, source=guard + template.source))
    assert r'{{ if .System }}{{ "<|im_start|>user\n" }}{{ .System }}{{ "\n\n" }}{{ else }}' in text
