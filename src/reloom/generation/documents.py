"""Several questions about one long text, which is read once into one cache."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from reloom.data.examples import split_text
from reloom.data.notes import progress
from reloom.data.options import MAX_LENGTH
from reloom.data.scattering import flowed
from reloom.data.tokenizer import require_unicode
from reloom.errors import UserError
from reloom.generation.job import Job
from reloom.generation.programs import MOST_TOKENS_PER_CALL, Programs
from reloom.generation.sampling import Ranking, stack
from reloom.generation.settings import Sampling
from reloom.layers.block import Cache
from reloom.store.loading import LoadedModel, with_max_length

_PIECE = 512  # No other job waits for its turn, so larger pieces than the engine's are faster.
_WINDOW_STEP = 2**16  # Texts of about the same length then share compiled programs.


def answer_all(loaded: LoadedModel, document: str, questions: Sequence[str], sampling: Sampling) -> Iterator[Job]:
    """A finished job for each question. Each sees the document and itself, and none of the others."""
    if not loaded.model.extendable_span():
        raise UserError(
            f"a {loaded.model.name} cannot go on from a text that it has read. Put the text in each prompt."
        )
    if sampling.echo:
        raise UserError("echo would repeat the whole document. Leave it out.")
    first, *parts = split_text(f" {flowed(require_unicode(document))}")
    frame, tokenizer = loaded.template.frame(first), loaded.tokenizer
    ids = np.concatenate([np.array(frame.prefix + frame.context, np.int32), *tokenizer.encode_batch(parts)])
    space = "" if tokenizer.adds_space else " "
    endings = [tokenizer.encode(space + flowed(question)) + frame.suffix for question in questions]
    longest = len(ids) + max(map(len, endings), default=0)
    loaded = _with_room(loaded, longest, sampling.max_tokens)
    programs = Programs(loaded, _PIECE)
    capacity = programs.capacity_for(longest + sampling.max_tokens)
    with progress("Reading the document", len(ids), "tokens") as advance:
        cache = programs.empty_cache(1, capacity)
        for start in range(0, len(ids), programs.piece):
            piece = ids[start : start + programs.piece].tolist()
            cache = programs.read(cache, piece, start)
            advance(len(piece))
    # What is kept by position needs no copy, since whatever lies beyond the document is ignored.
    grows = programs.grows_with(capacity)
    kept = jax.tree.map(lambda is_long, leaf: None if is_long else jnp.copy(leaf), grows, cache)
    for question, ending in zip(questions, endings, strict=True):
        cache = jax.tree.map(lambda is_long, now, then: now if is_long else jnp.copy(then), grows, cache, kept)
        room = min(sampling.max_tokens, loaded.model.max_len - len(ids) - len(ending))
        job = Job(
            loaded, question, dataclasses.replace(sampling, max_tokens=room, min_tokens=min(room, sampling.min_tokens))
        )
        cache = _answer(programs, cache, len(ids), ending, job)
        yield job


def _with_room(loaded: LoadedModel, prompt_length: int, answer_length: int) -> LoadedModel:
    model = loaded.model
    most = model.max_len if model.why_not_longer() else MAX_LENGTH
    if prompt_length >= most:
        remedy = ", or train preset recall" if model.why_not_longer() else ""
        raise UserError(
            f"the document and a question take {prompt_length:,} tokens, but this model reads at most {most:,}. "
            f"Give a shorter text{remedy}."
        )
    wanted = prompt_length + answer_length
    step = min(_WINDOW_STEP, 1 << wanted.bit_length())
    return loaded if wanted <= model.max_len else with_max_length(loaded, min(-(-wanted // step) * step, most))


def _answer(programs: Programs, cache: Cache, start: int, ending: list[int], job: Job) -> Cache:
    for at in range(0, len(ending), programs.piece):
        logits, cache = programs.extend(cache, ending[at : at + programs.piece], start + at, every=False)
    job.take(*(programs.choose(logits[-1], job.params) if job.room else ([], None)))
    while not job.finish_reason:
        last, place = np.array([[job.tokens[-1]], [start + len(ending) + len(job.tokens) - 1]], np.int32)
        count = min(job.sampling.max_tokens - len(job.tokens), job.stride, MOST_TOKENS_PER_CALL)
        written, ranking, cache = programs.decode(cache, last, place, np.ones(1, bool), stack([job.params]), count)
        job.take(written[0].tolist(), Ranking(ranking.ids[0], ranking.logprobs[0]))
    return cache
