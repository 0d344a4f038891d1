"""What a finished model says to a few of its validation examples."""

import numpy as np

from reloom.parallel import hosts
from reloom.store import files
from reloom.training.job import Outcome

_PROMPT_TOKENS = 16
_MOST_NEW_TOKENS = 48


def sample_responses(outcome: Outcome, directory: str) -> list[dict[str, str]]:
    val, tokenizer = outcome.data.val, outcome.data.tokenizer
    count = min(outcome.plan.settings.samples, len(val))
    if not count or hosts.host_count() > 1:  # A model that needed many hosts may not fit one device.
        return []

    from reloom.generation.api import load

    prompts, expected = [], []
    for index in np.arange(count) * len(val) // count:
        context, response = val.example(int(index))
        if not val.is_pair(int(index)):
            cut = min(_PROMPT_TOKENS, len(response) // 2)
            context, response = response[:cut], response[cut : cut + _MOST_NEW_TOKENS]
        prompts.append(tokenizer.decode(context.tolist()))
        expected.append(tokenizer.decode(response.tolist()))
    completions = load(directory).generate(prompts, temperature=0, max_tokens=_MOST_NEW_TOKENS)
    samples = [
        {"context": prompt, "model": completion.text, "expected": answer}
        for prompt, completion, answer in zip(prompts, completions, expected, strict=True)
    ]
    files.write_atomically(files.locate(directory) / "samples.json", files.to_json(samples))  # For `reloom report`.
    return samples
