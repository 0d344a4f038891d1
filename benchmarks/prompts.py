"""Long prompts in `reloom serve`, with SmolLM2-135M: a conversation's next turn, and a 1 MB prompt beside others.

The next turn is timed after a first round, which compiles.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from benchmarks.harness import Result, main, run_worker
from benchmarks.serving import CHAT, COMPLETIONS, Call, post, server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ("red", "green", "blue", "thread", "cloth", "wool", "silk", "warp")  # A token each.
QUESTION = {"role": "user", "content": "Which of those words came most often?"}
SHORT = Call(COMPLETIONS, {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True})


def ask(port: int, call: Call) -> tuple[float, dict[str, Any]]:
    began = time.perf_counter()
    with post(port, call) as response:
        answer = json.loads(response.read())
    if response.status != 200:
        raise RuntimeError(answer)
    return time.perf_counter() - began, answer


def next_turn(port: int, seed: int, words: int) -> dict[str, float]:
    """The wait for one token, after a history that the server has answered and after one that it has never seen."""

    def conversation(seed: int) -> list[dict[str, str]]:
        return [{"role": "user", "content": " ".join(random.Random(seed).choices(WORDS, k=words))}]

    _, first = ask(port, Call(CHAT, {"messages": conversation(seed), "max_tokens": 16, "ignore_eos": True, "seed": 0}))
    turns, figures = [first["choices"][0]["message"], QUESTION], {"history": first["usage"]["total_tokens"]}
    for name, opening in {"reused": conversation(seed), "new": conversation(100 + seed)}.items():
        figures[name] = ask(port, Call(CHAT, {"messages": opening + turns, "max_tokens": 1}))[0]
    return figures


def at_once(folder: str, words: int) -> dict[str, float]:
    """The wait for one token with no server and no prefix cache, which reads a prompt in one piece."""
    import reloom

    model, waits = reloom.load(folder), []
    for seed in range(4):
        began = time.perf_counter()
        model.generate(" ".join(random.Random(seed).choices(WORDS, k=words)), max_tokens=1)
        waits.append(time.perf_counter() - began)
    return {"wait": statistics.median(waits[1:])}


def beside_a_huge_prompt(port: int) -> list[Result]:
    words = " ".join(random.Random(0).choices(WORDS, k=190_000))
    huge = Call(COMPLETIONS, {"prompt": words, "n": 32, "max_tokens": 1})
    alone = statistics.median(ask(port, SHORT)[0] for _ in range(3))
    with ThreadPoolExecutor(1) as pool:
        running, waits = pool.submit(ask, port, huge), []
        while wait([running], timeout=10 * alone).not_done:  # Without pauses, they would take half of the time.
            waits.append(ask(port, SHORT)[0])
    return [
        Result("A 1 MB prompt with n = 32, compiling included", running.result()[0], "s"),
        Result("A request for 4 tokens, alone", alone, "s"),
        Result("The same beside it, median", statistics.median(waits or [alone]), "s"),
        Result("The same beside it, longest", max(waits or [alone]), "s"),
    ]


def measure(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="reloom-") as folder:
        if quick:
            run_worker("benchmarks.serving", "model", "quick", f"{folder}/model")
        else:
            run_worker("reloom", "import", "-from", MODEL, "-dir", f"{folder}/model", "-json")
        words = 4 if quick else 960
        whole = run_worker("benchmarks.prompts", "at_once", f"{folder}/model", words)["wait"]
        with server(f"{folder}/model") as (port, _):
            rounds = [next_turn(port, seed, words) for seed in range(4)][1:]
            history, reused, new = (statistics.median(run[name] for run in rounds) for name in rounds[0])
            return [
                Result("History", history, "tokens"),
                Result("First token, with the history cached", 1000 * reused, "ms"),
                Result("First token, without", 1000 * new, "ms"),
                Result("First token, reading the history at once", 1000 * whole, "ms"),
                Result("The sooner of those over cached", min(new, whole) / reused, "x", at_least=None if quick else 5),
                *beside_a_huge_prompt(port),
            ]


if __name__ == "__main__":
    if sys.argv[1:2] == ["at_once"]:
        from reloom.environment import prepare_process

        prepare_process()
        print(json.dumps(at_once(sys.argv[2], int(sys.argv[3]))))
    else:
        main("prompts", measure)
