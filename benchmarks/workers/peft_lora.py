"""The peer of the fine-tuning benchmark: `transformers` with `peft`, in float32. Arguments: a part, and JSON flags.

It is tuned beyond those libraries' trainers: the head runs on scored tokens only, sequences are packed or batched by
length, the optimizer is fused, and the adapter is merged before anything is scored.
"""

import csv
import itertools
import json
import math
import random
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import peft
import torch
import transformers

from benchmarks.harness import peak_megabytes
from benchmarks.workers.lora_task import BATCH, CHAT_SYSTEM, INTENT_SYSTEM, LENGTH, QUESTION, RANK, time_decoding

Message = dict[str, str]
Sequence = list[tuple[int, bool]]  # Each id, and whether it is scored.
LEARNING_RATE, WARMUP_STEPS = 1e-3, 5
BANKING_RATE = 3e-3  # It learns the labels sooner at this rate.


class Peer:
    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def add_adapter(self, blocks: str = "all") -> None:
        count = self.model.config.num_hidden_layers
        upper = rf".*\.({'|'.join(map(str, range(count // 2, count)))})\..*_proj"
        config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear" if blocks == "all" else upper)
        self._adapted = peft.get_peft_model(self.model, config).train()
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, weight_decay=0.0, fused=True)

    def encode(self, system: str, messages: list[Message]) -> Sequence:
        """SmolLM2's template, up to the last end token."""
        sequence: Sequence = []
        for message in [{"role": "system", "content": system}, *messages]:
            opening = "\n" * bool(sequence) + f"<|im_start|>{message['role']}\n"
            for text, scored in ((opening, False), (f"{message['content']}<|im_end|>", message["role"] == "assistant")):
                sequence += [(token, scored) for token in self.tokenizer.encode(text, add_special_tokens=False)]
        return sequence

    def loss(self, batch: list[Sequence], reduction: str) -> torch.Tensor:
        width = max(map(len, batch))
        ids, scored = torch.tensor([sequence + [(0, False)] * (width - len(sequence)) for sequence in batch]).unbind(-1)
        scored = scored[:, 1:].bool()
        features = self.model.model(ids[:, :-1], use_cache=False).last_hidden_state[scored]
        return torch.nn.functional.cross_entropy(self.model.lm_head(features), ids[:, 1:][scored], reduction=reduction)

    def step(self, batch: list[Sequence], rate: float) -> None:
        self.loss(batch, "mean").backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    def train_for(self, minutes: float, sequences: list[Sequence], batch_size: int, rate: float = LEARNING_RATE) -> int:
        """Returns the number of steps. The rate falls to zero over the second half of the time."""
        self.add_adapter()
        ordered = sorted(sequences, key=lambda sequence: len(sequence) + 4 * random.random())
        batches = [ordered[start : start + batch_size] for start in range(0, len(ordered), batch_size)]
        random.shuffle(batches)
        began, steps = time.perf_counter(), 0
        while (left := 1 - (time.perf_counter() - began) / (60 * minutes)) > 0:
            self.step(batches[steps % len(batches)], rate * min((steps + 1) / WARMUP_STEPS, 2 * left, 1))
            steps += 1
        self.model = self._adapted.merge_and_unload().eval()
        return steps

    def answer(self, conversations: list[list[Message]], **lengths: int) -> torch.Tensor:
        inputs = self.tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        with torch.inference_mode():
            return self.model.generate(**inputs, do_sample=False, **lengths)[:, inputs["input_ids"].shape[1] :]


def _conversations(path: Path) -> list[list[Message]]:
    return [json.loads(line)["messages"] for line in path.read_text().splitlines()]


def _intents(path: Path) -> list[list[Message]]:
    with path.open(newline="", encoding="utf-8") as file:
        return [
            [{"role": "user", "content": record["text"]}, {"role": "assistant", "content": record["category"]}]
            for record in csv.DictReader(file)
        ]


def speed(peer: Peer, args: SimpleNamespace) -> dict[str, float]:
    """Conversations end to end, cut into full sequences, so that nothing is spent on padding."""
    conversations = _conversations(Path(args.corpora) / "chat" / "train.jsonl")
    stream = itertools.chain.from_iterable(peer.encode(CHAT_SYSTEM, c) for c in itertools.cycle(conversations))
    peer.add_adapter(args.blocks)
    seconds = []
    for _ in range(args.steps + 1):
        batch = [list(itertools.islice(stream, LENGTH + 1)) for _ in range(BATCH)]
        began = time.perf_counter()
        peer.step(batch, LEARNING_RATE)
        seconds.append(time.perf_counter() - began)
    return {"tokens_per_second": BATCH * LENGTH / statistics.median(seconds[1:]), "peak_megabytes": peak_megabytes()}


def chat(peer: Peer, args: SimpleNamespace) -> dict[str, float]:
    train, val = _conversations(Path(args.corpora) / "chat" / "train.jsonl"), _conversations(Path(args.chat_val))
    steps = peer.train_for(args.minutes, [peer.encode(CHAT_SYSTEM, messages) for messages in train], batch_size=2)
    with torch.inference_mode():
        nats = sum(peer.loss([peer.encode(CHAT_SYSTEM, messages)], "sum").item() for messages in val)
    size = sum(len(turn["content"].encode()) for messages in val for turn in messages if turn["role"] == "assistant")
    return {"steps": steps, "bits_per_byte": nats / math.log(2) / size, "bytes": size}


def banking(peer: Peer, args: SimpleNamespace) -> dict[str, float]:
    train, test = (_intents(Path(args.corpora) / "banking" / name) for name in ("train.csv", "test.csv"))
    steps = peer.train_for(args.minutes, [peer.encode(INTENT_SYSTEM, pair) for pair in train], 16, BANKING_RATE)
    count = min(args.limit or len(test), len(test))
    test = sorted((test[n * len(test) // count] for n in range(count)), key=lambda pair: len(pair[0]["content"]))
    right, system = 0, {"role": "system", "content": INTENT_SYSTEM}
    for start in range(0, count, 32):
        pairs = test[start : start + 32]
        written = peer.answer([[system, question] for question, _ in pairs], max_new_tokens=20)
        answers = peer.tokenizer.batch_decode(written, skip_special_tokens=True)
        right += sum(answer.strip() == intent["content"] for answer, (_, intent) in zip(answers, pairs, strict=True))
    return {"steps": steps, "exact_match": right / count}


def decoding(peer: Peer, args: SimpleNamespace) -> dict[str, float]:
    def write(count: int) -> int:
        return peer.answer(
            [[{"role": "user", "content": QUESTION}]], min_new_tokens=count, max_new_tokens=count
        ).numel()

    return time_decoding(write, args.new_tokens)


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    flags = SimpleNamespace(**json.loads(sys.argv[2]))
    part = {"speed": speed, "chat": chat, "banking": banking, "decoding": decoding}[sys.argv[1]]
    print(json.dumps(part(Peer(flags.model), flags)))
