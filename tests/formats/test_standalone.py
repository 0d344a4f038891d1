"""StableHLO and SavedModel exports, run where Reloom cannot be imported, against `reloom generate`."""

import json
import re
import runpy

import jax
import numpy as np
import pytest

import reloom
from reloom import resources
from reloom.config.statements import Config
from reloom.data.templates import plain_template
from reloom.data.templates.plain import RoleTemplate
from reloom.data.tokenizer import SentencePieceTokenizer
from reloom.formats.folder import write_files
from reloom.formats.stablehlo import RUNNER as RUNNER_FILE
from reloom.formats.stablehlo import prompting_record
from reloom.formats.vocabulary import standalone_tokenizer
from reloom.store.loading import LoadedModel
from tests.data.chat_styles import STYLES, styled_template
from tests.formats.samples import contents, export, foreign_model, run_without, tiny_bundle, tokenizer
from tests.tiny import OURS, tiny_model

NEW_TOKENS = 60  # More than the window holds.
PROMPTS = ["the weaver ▁ wove\n/n <sep> 안", "", "quick threads, 42! " * 30]
SEEDED = {"temperature": 0.9, "seed": 11}
TRUNCATED = {"top_k": 20, "top_p": 0.8}

RUNNER = """
import contextlib, functools, io, runpy
answer = []
for folder in request["folders"]:
    main = runpy.run_path(f"{folder}/generate.py")["main"]
    main.__globals__["Model"] = functools.cache(main.__globals__["Model"])  # Compiles once for all prompts.
    answer.append([])
    for flags in request["flags"]:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            main([folder, "-json", *flags])
        answer[-1].append(json.loads(out.getvalue()))
"""
TENSORFLOW = """
import tensorflow as tf
answer = []
for case in request:
    model = tf.saved_model.load(case["folder"])
    answer.append({})
    for name, inputs in case["calls"].items():
        signature = model.signatures[name]
        specs = signature.structured_input_signature[1]
        outputs = signature(**{key: tf.constant(value, specs[key].dtype) for key, value in inputs.items()})
        answer[-1][name] = {
            key: [text.decode() for text in value.numpy()] if value.dtype == tf.string else value.numpy().tolist()
            for key, value in outputs.items()
        }
"""


def bundle_of(case, folder):
    if case == "gpt2_text":  # Two prefill widths, and a tokenizer that lacks the framing ids.
        foreign = SentencePieceTokenizer(foreign_model(), {"/n": "\n"})
        return tiny_bundle(folder, "gpt2", "text", "data.max_length = 80\n", foreign)
    if case == "chat":  # Two end ids, a system turn, and a template that trims.
        return tiny_bundle(folder, extra="data.max_length = 80\n", template=styled_template("gemma3").with_system("Hi"))
    if case == "roles":  # The system turn fits at first, and is cut when the window slides.
        return tiny_bundle(folder, "relm", template=RoleTemplate(tokenizer(), system="zyx " * 8))
    if case == "encoder_decoder_text":
        return tiny_bundle(folder, "encoder_decoder", "text")
    seed = 1 if case == "hybrid" else 0  # With seed 0, it ends every text before the window slides.
    return tiny_bundle(folder, case, vocabulary=tokenizer(symbols=(("/n", "\n"),)), seed=seed)


def cases(*quick):
    """The other models take the same path through the exporters, and run with the exhaustive tests."""
    rest = [
        case
        for case in [*OURS, "gpt2_text", "encoder_decoder_text", "trax_transformer", "chat", "roles"]
        if case not in quick
    ]
    return pytest.mark.parametrize("names", [quick, pytest.param(rest, marks=pytest.mark.exhaustive)], ids="+".join)


def exported(names, form, tmp_path):
    bundles = [bundle_of(name, tmp_path / name) for name in names]
    return [reloom.load(b) for b in bundles], [export(b, form, f"{b}-{form}")["out"] for b in bundles]


def assert_same(completion, tokens, text):
    assert tokens == completion.tokens
    # A character that the last token leaves unfinished is dropped by `generate` and replaced by an export.
    assert text.rstrip("�") == completion.text.rstrip("�")


@cases("recall", "gpt2_text")
@pytest.mark.integration
def test_the_runner_writes_what_generate_writes(names, tmp_path):
    models, folders = exported(names, "stablehlo", tmp_path)
    requests = [*((prompt, {"temperature": 0}) for prompt in PROMPTS), (PROMPTS[0], SEEDED)]
    flags = [
        [f"-{key}={value}" for key, value in {"prompt": prompt, "max_tokens": NEW_TOKENS, **settings}.items()]
        for prompt, settings in requests
    ]
    absent = [
        "reloom",
        "trax",
        "gin",
        "tensorflow",
        "flatbuffers",
        "google.protobuf",
        *["tokenizers"] * ("chat" not in names),
    ]
    answers = run_without(absent, RUNNER, {"folders": folders, "flags": flags})
    for model, results in zip(models, answers, strict=True):
        assert max(len(result["tokens"]) for result in results) == NEW_TOKENS
        for (prompt, settings), result in zip(requests, results, strict=True):
            assert_same(model.generate(prompt, max_tokens=NEW_TOKENS, **settings), result["tokens"], result["text"])


TEMPLATES = {
    **{style: lambda style=style: styled_template(style).with_kind("pairs") for style in STYLES},
    "base text": lambda: styled_template("base"),
    "plain": lambda: plain_template("pairs", tokenizer()),
    "roles": lambda: RoleTemplate(tokenizer()),
}


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_runner_frames_and_decodes_text_as_the_template_does(name, system, tmp_path):
    template = TEMPLATES[name]().with_system(system)
    loaded = LoadedModel(tiny_model("gpt2"), {}, template, Config(), 0, name)
    record = json.loads(json.dumps(prompting_record(loaded))) | {"kind": template.kind}
    write_files(tmp_path, standalone_tokenizer(template.tokenizer))
    text = runpy.run_path(str(RUNNER_FILE))["Text"](tmp_path, record)
    for prompt in [*PROMPTS[::2], "\n\n the ", " \n", "<|im_end|><eos><bos><|eot_id|></think>\ufdd0"]:
        context, framing = text.frame(prompt)
        prefix, suffix = framing or record["framing"]
        assert prefix + context + suffix == template.frame(prompt).ids
        assert text.decode(context, prompt) == template.tokenizer.decode(context)
    assert text.decode(template.tokenizer.encode("한글뷁")[:-1], "x") == "한글�"


@cases("roles")
@pytest.mark.usefixtures("no_xla_flags")
@pytest.mark.integration
def test_a_savedmodel_writes_what_generate_writes(names, tmp_path):
    models, folders = exported(names, "savedmodel", tmp_path)
    request = []
    for model, folder in zip(models, folders, strict=True):
        sequences = [model.loaded.template.frame(prompt).context for prompt in PROMPTS]
        padded = [sequence + [0] * (len(sequences[-1]) - len(sequence)) for sequence in sequences]
        inputs = {"tokens": padded, "lengths": list(map(len, sequences)), "max_tokens": [NEW_TOKENS] * len(sequences)}
        length = model.loaded.model.max_len - 3
        scored = {"tokens": [sequences[-1][:length], sequences[-1][1 : length + 1]]}
        calls = {
            "serving_default": inputs,
            "sample": inputs | {key: [value] * len(sequences) for key, value in (SEEDED | TRUNCATED).items()},
            "logits": scored | ({"prompt_lengths": [4, 9]} if model.loaded.model.has_encoder else {}),
        }
        request.append({"folder": folder, "calls": calls})
    answers = run_without(["reloom", "trax", "jax", "jaxlib", "gin"], TENSORFLOW, request)
    for model, case, answer in zip(models, request, answers, strict=True):
        for name, settings in (("serving_default", {"temperature": 0}), ("sample", SEEDED | TRUNCATED)):
            result = answer[name]
            for sequence, prompt in enumerate(PROMPTS):
                completion = model.generate(prompt, max_tokens=NEW_TOKENS, **settings)
                assert_same(
                    completion, result["tokens"][sequence][: result["lengths"][sequence]], result["text"][sequence]
                )
                assert result["finish_reason"][sequence] == completion.finish_reason
        inputs = map(np.int32, case["calls"]["logits"].values())
        expected = jax.jit(model.loaded.model.logits)(model.loaded.weights, *inputs)
        np.testing.assert_allclose(answer["logits"]["logits"], expected, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("no_xla_flags")
def test_savedmodel_versions_add_up_and_the_manuals_example_runs(tmp_path):
    import tensorflow as tf

    bundle, out = tiny_bundle(tmp_path / "run", "relm", extra="sizes.n_layers = 1\n"), tmp_path / "served"
    export(bundle, "savedmodel", out)
    first = contents(out / "1")
    assert export(bundle, "savedmodel", out)["out"] == str(out / "2")
    assert sorted(path.name for path in out.iterdir()) == ["1", "2"] and contents(out / "1") == first

    manual = (resources.ROOT / "export" / "README.md").read_text()
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "saved_model" in code]
    scope = {}
    exec(example.replace("export/out/train-savedmodel", str(out)), scope)
    completion = reloom.load(bundle).generate("Hello", max_tokens=32, temperature=0)
    assert scope["answer"]["tokens"].numpy()[0].tolist() == completion.tokens

    good = {"tokens": [[5, 6]], "lengths": [2], "max_tokens": [3]}
    for name, bad in {"tokens": [[5, 9999]], "lengths": [3], "max_tokens": [0]}.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{name} must"):
            scope["model"].signatures["generate"](**{k: tf.constant(v) for k, v in (good | {name: bad}).items()})
