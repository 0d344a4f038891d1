"""lm-evaluation-harness scores a served model as its own `hf` back end scores the export."""

import dataclasses
import json

import numpy as np
import pytest

from reloom.generation.engine import Engine
from reloom.generation.generator import load_for_generation
from reloom.generation.prefixes import PrefixCache
from reloom.store.bundle import write_bundle
from tests.formats.samples import export, run_without, tiny_bundle
from tests.generation.models import full_pass_logprobs
from tests.serving.servers import serving

pytestmark = pytest.mark.integration

CONTEXTS = ["the weaver number", "Hello, 세상 🙂", "wove 21 quick brown threads... " * 7, "3"]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "likelihood": {"output_type": "loglikelihood", "doc_to_target": "next", "target_delimiter": ""},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "context"},
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "next",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
    },
}
SCRIPT = """
import lm_eval, lm_eval.tasks
manager, answer = lm_eval.tasks.TaskManager(include_path=request["tasks"], include_defaults=False), {}
for backend, arguments in request["backends"].items():
    done = lm_eval.simple_evaluate(
        backend, arguments, request["names"], batch_size=3, device="cpu", task_manager=manager, bootstrap_iters=0
    )
    answer[backend] = {
        name: {
            "scores": {key: value for key, value in done["results"][name].items() if isinstance(value, float)},
            "responses": [response for sample in done["samples"][name] for response in sample["filtered_resps"]],
        }
        for name in request["names"]
    }
"""


def plain_spoken(folder):
    """A random model that never prefers a stray byte, which each side would mend in its own way."""
    loaded = load_for_generation(tiny_bundle(folder / "random", "llama", "text", "data.max_length = 200\n"))
    tokenizer, weights = loaded.tokenizer, {name: np.array(weight) for name, weight in loaded.weights.items()}
    head = weights["head.kernel"].T if "head.kernel" in weights else weights["tokens.embedding"]
    head[[token for token in range(tokenizer.vocab_size) if not tokenizer.token_bytes(token).isascii()]] *= 0.01
    write_bundle(folder / "bundle", dataclasses.replace(loaded, weights=weights).stored())
    return load_for_generation(folder / "bundle")


def write_tasks(folder, loaded):
    def likeliest(context):
        return loaded.tokenizer.decode([full_pass_logprobs(loaded, loaded.tokenizer.encode(context))[-1].argmax()])

    choices = [" wove 7", " threads", " 한국어"]
    following = [" quick", *(likeliest(context) or " quick" for context in CONTEXTS[1:])]
    records = [
        {"context": context, "next": text, "choices": choices, "label": number % 3}
        for number, (context, text) in enumerate(zip(CONTEXTS, following, strict=True))
    ]
    (folder / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "records.jsonl")}}}
    for name, task in TASKS.items():
        described = {"task": name, **data, "test_split": "test", "doc_to_text": "context", **task}
        (folder / f"{name}.yaml").write_text(json.dumps(described))


def test_the_harness_gives_the_same_scores_through_the_server_as_on_the_export(tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    loaded = plain_spoken(tmp_path)
    export(tmp_path / "bundle", "huggingface", tmp_path / "export")
    write_tasks(tmp_path, loaded)
    with serving(Engine(loaded, 1, PrefixCache()), template=loaded.template, slots=1) as client:
        backends = {
            "local-completions": f"base_url={client.base_url}/v1/completions,model=tiny,max_length=201",
            "hf": f"pretrained={tmp_path / 'export'},dtype=float32,add_bos_token=False",
        }
        request = {"tasks": tmp_path, "names": list(TASKS), "backends": backends}
        ours, theirs = run_without(["reloom", "trax", "jax", "tensorflow"], SCRIPT, request).values()
    for name in TASKS:
        assert ours[name]["scores"] == pytest.approx(theirs[name]["scores"], rel=1e-4) != {}
    for name in ("choice", "likelihood", "rolling"):
        np.testing.assert_allclose(ours[name]["responses"], theirs[name]["responses"], atol=1e-4, rtol=1e-5)
    assert {is_greedy for _, is_greedy in ours["likelihood"]["responses"]} == {True, False}
    assert ours["written"]["responses"] == theirs["written"]["responses"] and all(ours["written"]["responses"])
