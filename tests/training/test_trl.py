"""Each objective's loss and gradient against TRL's, from the same records, for a model that has left its reference."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import reloom
from reloom.data.templates.plain import RoleTemplate
from reloom.store.bundle import write_bundle
from reloom.store.loading import read_weights
from reloom.training import job
from reloom.training.feedback import Preferences
from reloom.training.loop import Loop
from tests.formats.samples import TEXTS, export, family_bundle, run_without, tokenizer
from tests.tiny import lively_weights

pytestmark = pytest.mark.integration

ASKED = [[{"role": "user", "content": text[11 : 20 + 3 * n]}] for n, text in enumerate(TEXTS[:4])]
GOOD, BAD = (
    [[{"role": "assistant", "content": x[: 3 + 4 * n]}] for n in range(4)]
    for x in ("wove the threads", "Hello, world!")
)
RECORDS = {
    "dpo": [{"prompt": p, "chosen": a, "rejected": b} for p, a, b in zip(ASKED, GOOD, BAD[::-1], strict=True)][:3],
    "kto": [
        {"prompt": p, "completion": a, "label": n % 2 == 0} for n, (p, a) in enumerate(zip(ASKED, GOOD, strict=True))
    ],
    "grpo": [{"prompt": p, "signal": n > 0} for n, p in enumerate(ASKED)],
    "distill": [{"prompt": p, "completion": a} for p, a in zip(ASKED, GOOD, strict=True)],
}
GIN = ["lora.rank = None", "run.optimizer = @AdamW", "run.clip_norm = None", "run.samples = 0"]
GIN += ["recompute.mixer = 'none'", "recompute.mlp = 'none'"]
PEER = """
import os
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
import datasets, safetensors.torch, torch, transformers, trl
from trl.experimental.gkd import GKDTrainer

datasets.Dataset.shuffle = lambda data, seed: data  # KTO's reference point depends on the order.

def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(f"{request['root']}/{name}", dtype=torch.float32)

def first_loss(kind, config, case, size, more, **settings):
    settings |= dict(use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    args = config(request["root"], per_device_train_batch_size=size, **settings)
    data = datasets.Dataset.from_list(case["records"])
    trainer = kind(model, args=args, train_dataset=data, processing_class=tokenizer, **more)
    trainer.current_gradient_accumulation_steps = 1
    if "samples" in case:
        trainer._generate_single_turn = lambda *_: (case["samples"], None, None)
    model.train()
    return trainer.compute_loss(model, trainer._prepare_inputs(next(iter(trainer.get_train_dataloader()))))

answer, tokenizer = {}, transformers.AutoTokenizer.from_pretrained(request["root"] + "/base-hf")
for objective, case in request["cases"].items():
    model, base, size = load("moved-hf"), load("base-hf"), len(case["records"])
    if objective == "dpo":
        loss = first_loss(trl.DPOTrainer, trl.DPOConfig, case, size, {"ref_model": base}, loss_type=["sigmoid", "sft"])
        reported = first_loss(trl.DPOTrainer, trl.DPOConfig, case, size, {"ref_model": base})
    elif objective == "kto":
        loss = reported = first_loss(trl.KTOTrainer, trl.KTOConfig, case, size, {"ref_model": base})
    elif objective == "grpo":
        more, settings = {"reward_funcs": lambda **_: case["rewards"]}, dict(num_generations=4, shuffle_dataset=False)
        loss = reported = first_loss(trl.GRPOTrainer, trl.GRPOConfig, case, 4 * size, more, **settings)
    else:
        sides = []
        for record in case["records"]:
            prompt = tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True)["input_ids"]
            ids = torch.tensor([tokenizer.apply_chat_template(record["prompt"] + record["completion"])["input_ids"]])
            sides.append([side(ids).logits[0, len(prompt) - 1 : -1] for side in (model, base)])
        student, teacher = map(torch.cat, zip(*sides))
        loss = reported = GKDTrainer.generalized_jsd_loss(student, teacher.detach(), beta=0)
    loss.backward()
    grads = {name: weight.grad for name, weight in model.named_parameters()}
    safetensors.torch.save_file(grads, f"{request['root']}/{objective}.safetensors")
    answer[objective] = reported.item()
"""


class TakenError(Exception):
    pass


def exported(root, name, weights):
    write_bundle(root / name, dataclasses.replace(read_weights(root / "base"), weights=weights))
    export(root / name, "huggingface", root / f"{name}-hf")
    return root / f"{name}-hf"


def first_step(root, objective, moved, patch):
    """The figures and the gradient of a run's first batch, and what the peer needs to make the same batch."""
    case, found = {"records": RECORDS[objective]}, {}

    def reward(prompts, completion_ids, signal, **_):
        case["records"] = [{"prompt": prompt} for prompt in prompts[::4]]
        case["samples"], case["rewards"] = (
            completion_ids,
            [ids[0] % 5 * x for ids, x in zip(completion_ids, signal, strict=True)],
        )
        return case["rewards"]

    def train(loop):
        trainer, feed = loop._trainer, loop._feed
        weights = {name: jax.device_put(moved[name], x.sharding) for name, x in trainer.state.weights.items()}
        trainer.state = trainer.state._replace(weights=weights)
        batch = loop._batch(0)
        found.update(jax.device_get(trainer.one_step(batch, loop.new_rng(), 0.0)))
        found["grads"] = {name: 10 * np.asarray(trainer.state.optimizer[f"mu.{name}"]) for name in weights}
        if isinstance(feed, Preferences):  # KTO mismatches each prompt with the answer before it.
            [row] = feed._rows._rows
            case["records"], found["shared"] = [RECORDS[objective][example] for example, _ in row], batch.shared[0]
        raise TakenError

    patch.setattr(Loop, "train", train)
    patch.setattr(job, "_try_base", lambda *_: None)
    own = {
        "grpo": {"reward": reward, "gin": [*GIN, "GRPO.group_size = 4", "GRPO.max_tokens = 6"]},
        "distill": {"teacher": root / "base", "gin": GIN},
    }.get(objective, {"gin": GIN})
    (data := root / f"{objective}.jsonl").write_text("\n".join(map(json.dumps, RECORDS[objective])))
    with pytest.raises(TakenError):
        reloom.train(
            root / objective, init_from=root / "base", objective=objective, train=data, val=data, batch_size=4, **own
        )
    return found, case


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    root = tmp_path_factory.mktemp("trl")
    template = RoleTemplate(tokenizer())
    model = reloom.load(family_bundle(root / "base", "llama", "sizes.n_layers = 1", template)).loaded.model
    base, noise = lively_weights(model), lively_weights(model, seed=1)
    base["head.kernel"][:, template.end_ids[0]] *= 10  # Some samples end early.
    moved = {name: (0.6 * x + 0.1 * noise[name]).astype(np.float32) for name, x in base.items()}
    exported(root, "base", base)
    exported(root, "moved", moved)
    with pytest.MonkeyPatch.context() as patch:
        steps = {objective: first_step(root, objective, moved, patch) for objective in RECORDS}
    request = {"root": root, "cases": {objective: case for objective, (_, case) in steps.items()}}
    return root, steps, run_without(["reloom", "trax", "jax", "tensorflow"], PEER, request)


@pytest.mark.parametrize("objective", RECORDS)
def test_the_loss_and_the_gradient_are_trls(objective, compared):
    root, steps, losses = compared
    found, case = steps[objective]
    own = found["kl" if objective == "distill" else "loss"] / found["scored"]
    assert own == pytest.approx(losses[objective], rel=1e-4, abs=1e-6)
    grads = safetensors.numpy.load_file(exported(root, f"{objective}-grads", found["grads"]) / "model.safetensors")
    for name, expected in safetensors.numpy.load_file(root / f"{objective}.safetensors").items():
        assert np.abs(expected).max() > 1e-5
        np.testing.assert_allclose(grads[name], expected, atol=2e-4 * np.abs(expected).max(), err_msg=name)
    if objective == "kto":
        assert found["shared"] > 0.1  # Or the reference point would not be tested.
    if objective == "grpo":
        assert found["no_signal"] == 4 and len(set(map(len, case["samples"]))) > 1
