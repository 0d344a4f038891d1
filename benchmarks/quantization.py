"""What each GGUF quantization of SmolLM2 costs in loss, and gains in size and speed, measured by llama.cpp itself."""

import json
import math
import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks import harness, runs
from benchmarks.harness import Result
from reloom.data.tokenizer import usable_cores
from reloom.formats import QUANTIZATIONS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama(program: str, model: Path, *flags: object) -> subprocess.CompletedProcess[str]:
    command = [f"llama-{program}", "-m", model, "-t", usable_cores(), *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)


def _loss(model: Path, text: Path, chunks: int) -> float:
    """Over the second half of each chunk of 512 tokens."""
    done = llama("perplexity", model, "-f", text, "-c", 512, "--chunks", chunks)
    return math.log(float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0]))


def _speeds(model: Path) -> dict[str, float]:
    tests = json.loads(llama("bench", model, "-p", 128, "-n", 32, "-r", 1, "-o", "json").stdout)
    return {"decode" if test["n_gen"] else "prefill": test["avg_ts"] for test in tests}


def measure(quick: bool) -> list[Result]:
    lines = (harness.corpora() / "chat" / "val.jsonl").read_text().splitlines()
    with tempfile.TemporaryDirectory() as name:
        folder, results = Path(name), []
        text = folder / "dialogues.txt"
        text.write_text("\n".join(turn["content"] for line in lines for turn in json.loads(line)["messages"]))
        runs.reloom("import", "-from", MODEL, "-dir", folder / "bundle")
        models = {kind: folder / kind / "model.gguf" for kind in (("q8_0",) if quick else QUANTIZATIONS)}
        for kind in models:
            runs.reloom(
                "export", "-dir", folder / "bundle", "-format", "gguf", "-quantize", kind, "-out", folder / kind
            )
        speeds = harness.alternate(
            {kind: lambda m=model: _speeds(m) for kind, model in models.items()}, 1 if quick else 3
        )
        for kind, model in models.items():
            results += [
                Result(f"{kind}: size", model.stat().st_size / 1e6, "MB"),
                Result(f"{kind}: loss", _loss(model, text, 1 if quick else 8), "nats/token"),
                *(Result(f"{kind}: {phase}", speed, "tokens/s") for phase, speed in speeds[kind].items()),
            ]
        return results


if __name__ == "__main__":
    harness.main("quantization", measure)
