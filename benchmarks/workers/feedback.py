"""One side of the benchmark of objectives. Arguments: the side, 'dpo' or 'grpo', a JSON file of records, and steps."""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import peak_megabytes
from benchmarks.workers.lora_task import MODEL, RANK

PAIRS, PROMPTS, GROUP, TOKENS = 4, 4, 8, 16
Ends = list[float]  # When each step ended.


def right_total(completions: list, total: list[int], **_: object) -> list[float]:
    found = (re.findall(r"\d+", turn["content"]) for [turn] in completions)
    return [float(str(number) in numbers) for numbers, number in zip(found, total, strict=True)]


def with_reloom(objective: str, records: list[dict], steps: int, folder: str) -> Ends:
    import reloom

    ends = []

    class Timing(reloom.Callback):
        def on_step(self, status, metrics) -> None:
            ends.append(time.perf_counter())

    gin = ["run.samples = 0", "run.report_every = 1", "run.epochs = 1"]
    flags = {"gin": gin}
    if objective == "grpo":
        flags = {"gin": [*gin, f"GRPO.max_tokens = {TOKENS}"], "reward": right_total, "steps": steps + 1}
    data = {"train": records, "val": records[:1], "precision": "float32"}
    reloom.train(folder, callbacks=[Timing()], init_from=MODEL, objective=objective, **data, **flags)
    return ends


def with_trl(objective: str, records: list[dict], steps: int, folder: str) -> Ends:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import datasets
    import peft
    import torch
    import transformers
    import trl

    ends = []

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    count = model.config.num_hidden_layers
    upper = rf".*\.({'|'.join(map(str, range(count // 2, count)))})\..*_proj"
    shared = {"train_dataset": datasets.Dataset.from_list(records), "callbacks": [Timing()]}
    shared["peft_config"] = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=upper)
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
    if objective == "dpo":
        config = trl.DPOConfig(folder, per_device_train_batch_size=PAIRS, num_train_epochs=1, **settings)
        trl.DPOTrainer(model, args=config, **shared).train()
    else:
        sizes = {"per_device_train_batch_size": PROMPTS * GROUP, "max_completion_length": TOKENS}
        config = trl.GRPOConfig(folder, num_generations=GROUP, max_steps=steps + 1, **sizes, **settings)
        trl.GRPOTrainer(model, right_total, args=config, **shared).train()
    return ends


if __name__ == "__main__":
    side, objective, path, steps = sys.argv[1:]
    records = json.loads(Path(path).read_text())
    with tempfile.TemporaryDirectory() as scratch:
        ends = {"reloom": with_reloom, "trl": with_trl}[side](objective, records, int(steps), scratch)
    in_a_step = len(records) / len(ends) if objective == "dpo" else PROMPTS * GROUP
    per_second = in_a_step * (len(ends) - 1) / (ends[-1] - ends[0])
    print(json.dumps({"per_second": per_second, "peak_megabytes": peak_megabytes()}))
