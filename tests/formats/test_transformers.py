"""Agreement with `transformers` itself, on tiny exports and on distilgpt2 from the Hub."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import reloom
from tests.formats.samples import byte_level_tokenizer, command, export, run_without, tiny_bundle, tokenizer

pytestmark = pytest.mark.integration

DISTILGPT2 = "distilbert/distilgpt2"
TRANSFORMERS = """
import numpy, torch, transformers
answer = []
for case in request:
    tokenizer = transformers.AutoTokenizer.from_pretrained(case["model"])
    model, report = transformers.AutoModelForCausalLM.from_pretrained(case["model"], output_loading_info=True)
    inputs = tokenizer(case["prompt"], return_tensors="pt")
    with torch.no_grad():
        numpy.save(case["logits"], model(**inputs).logits[0].numpy())
    ids = inputs["input_ids"][0].tolist()
    new = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, len(ids) :].tolist()
    turns = [{"role": "user", "content": "the weaver"}, {"role": "assistant", "content": "wove <sep>"}]
    chat = tokenizer.chat_template and tokenizer.apply_chat_template(turns, return_dict=False)
    text = tokenizer.decode(new, skip_special_tokens=True)
    answer.append({"ids": ids, "new": new, "text": text, "chat": chat, "missing": list(report["missing_keys"])})
"""


def compare(pairs, prompt, folder):
    """Holds each of our models to its twin in `transformers`, run where Reloom cannot be imported."""
    request = [
        {"model": theirs, "prompt": prompt, "logits": folder / f"{n}.npy"} for n, (_, theirs) in enumerate(pairs)
    ]
    answers = run_without(["reloom", "trax", "jax", "tensorflow"], TRANSFORMERS, request)
    for (ours, theirs), case, answer in zip(pairs, request, answers, strict=True):
        model = reloom.load(ours)
        loaded, vocabulary = model.loaded, model.loaded.tokenizer
        assert not answer["missing"]
        assert answer["ids"] == loaded.template.frame(prompt).ids
        logits = jax.jit(loaded.model.logits)(loaded.weights, np.int32([answer["ids"]]))[0]
        difference = np.abs(logits - np.load(case["logits"])).max()
        print(f"{theirs}: the logits differ by at most {difference:.1e}")
        assert difference < 1e-3
        completion = model.generate(prompt, max_tokens=32, temperature=0)
        assert answer["new"] == completion.tokens + [vocabulary.special.end] * (completion.finish_reason == "stop")
        if "�" not in answer["text"]:
            assert answer["text"] == completion.text
        if theirs != DISTILGPT2:
            context = loaded.template.turn_break.join(["the weaver", "wove <sep>"])
            assert answer["chat"] == loaded.template.frame(context).ids


def test_tiny_exports_give_the_checkpoints_logits_and_greedy_tokens(tmp_path):
    wide = "data.max_length = 96\n"
    sources = [
        tiny_bundle(tmp_path / "pairs", extra=wide, vocabulary=tokenizer(symbols=(("/n", "\n"), ("/b", "/b")))),
        tiny_bundle(tmp_path / "text", "gpt2", "text", f"{wide}GPT2.tied_head = False", tokenizer("unigram")),
        tiny_bundle(tmp_path / "bytes", extra=wide, vocabulary=byte_level_tokenizer()),
    ]
    pairs = [(source, export(source, "huggingface", f"{source}-hub")["out"]) for source in sources]
    compare(pairs, " the  weaver ▁\n<end> <0x41>", tmp_path)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilgpt2")
    assert command("import", "-from", DISTILGPT2, "-dir", folder)["vocab_size"] == 50257
    return folder


def test_distilgpt2_matches_and_exports_back(imported, tmp_path):
    exported = export(imported, "huggingface", tmp_path / "hub")["out"]
    compare([(imported, DISTILGPT2), (imported, exported)], "The meaning of life is", tmp_path)


def test_distilgpt2_improves_on_shakespeare_and_exports_back(corpora, imported, tmp_path):
    tuned, train, val = (tmp_path / name for name in ("tuned", "train.txt", "val.txt"))
    plays = (corpora / "shakespeare" / "input.txt").read_text()
    train.write_text(plays[:40_000])
    val.write_text(plays[-800:])
    flags = ["-train", train, "-val", val, "-max_length", 128, "-batch_size", 2, "-steps", 12]
    bindings = ["-gin", "run.warmup_steps = 1", "-gin", "run.samples = 0"]
    arguments = ["-m", "reloom", "train", "-init_from", imported, "-dir", tuned, *flags, *bindings]
    # The tests' four devices and unoptimised code suit tiny models only.
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True)
    before, after = (reloom.load(model).score(plays[-400:]).loss for model in (imported, tuned))
    print(f"Held-out loss: {before:.3f} before fine-tuning, {after:.3f} after")
    assert after < before - 0.1
    compare([(tuned, export(tuned, "huggingface", tmp_path / "hub")["out"])], "The meaning of life is", tmp_path)
