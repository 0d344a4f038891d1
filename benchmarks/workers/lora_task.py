"""What both sides of the fine-tuning benchmark are asked to do."""

import statistics
import time
from collections.abc import Callable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
BATCH, LENGTH = 2, 512
# Short system turns, since the template's own would be a large part of each banking example.
CHAT_SYSTEM, INTENT_SYSTEM = "Help.", "Intent?"
QUESTION = "Tell me a story about a weaver."


def time_decoding(write: Callable[[int], int], new_tokens: int) -> dict[str, float]:
    """`write(n)` answers `QUESTION` with exactly n tokens, and returns their number."""
    began = time.perf_counter()
    write(2)  # The second token is the first that needs a decoding step.
    first, rates = time.perf_counter() - began, []
    for _ in range(4):
        began = time.perf_counter()
        rates.append(write(new_tokens) / (time.perf_counter() - began))
    return {"decoded_per_second": statistics.median(rates[1:]), "first_token_seconds": first}
