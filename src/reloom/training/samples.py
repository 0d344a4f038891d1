"""What a finished model says to a few of its validation examples."""

from reloom.data.answers import sample_prompts
from reloom.parallel import hosts
from reloom.store import files
from reloom.training.job import Outcome

_MOST_NEW_TOKENS = 48


def sample_responses(outcome: Outcome, directory: str) -> list[dict[str, str]]:
    count = outcome.plan.settings.samples
    if not count or hosts.host_count() > 1:  # A model that needed many hosts may not fit one device.
        return []

    from reloom.generation.api import load

    chosen = sample_prompts(outcome.data.val, count)
    prompts = [sample.prompt for sample in chosen]
    completions = load(directory).completions(prompts, temperature=0, max_tokens=_MOST_NEW_TOKENS)
    samples = [
        {"context": sample.context, "model": completion.text, "expected": sample.expected}
        for sample, completion in zip(chosen, completions, strict=True)
    ]
    files.write_atomically(files.locate(directory) / "samples.json", files.to_json(samples))  # For `reloom report`.
    return samples
