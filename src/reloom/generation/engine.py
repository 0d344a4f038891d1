"""Continuous batching: each job's prompt is read into a cache, and jobs join and leave one batch between steps."""

import contextlib
import dataclasses
import time

import numpy as np

from reloom.checks import require_whole
from reloom.data.examples import Prompt
from reloom.data.notes import progress
from reloom.generation.constraints import vocabulary
from reloom.generation.job import Job, TokenLogprob
from reloom.generation.prefixes import Prefix, PrefixCache
from reloom.generation.programs import LONGEST_READ_AT_ONCE, MOST_TOKENS_PER_CALL, Compiler, Programs
from reloom.generation.prompts import AnyPrompt, EncodedPrompt, open_prompt
from reloom.generation.sampling import Ranking, stack
from reloom.generation.settings import Sampling
from reloom.layers.base import Weights
from reloom.layers.block import Cache
from reloom.store.loading import LoadedModel

_SECONDS_PER_STEP = 0.04  # Long enough to hide the cost of a call, short enough to stream and to cancel.
_LONGEST_WARMED = 1024
_LOOKAHEAD = 128  # Tokens. A sequence this near the end of its cache has the next size compiled.


class Engine:
    """Use it from one thread. The batch has only about as many rows, and as long a cache, as its jobs need.

    With `prefixes` it reuses what it has read before, and reads prompts in turns with writing, the shortest first.
    """

    def __init__(
        self, loaded: LoadedModel, slots: int = 8, prefixes: PrefixCache | None = None, shrinks: bool = True
    ) -> None:
        """Unless it `shrinks`, the batch keeps a row for every slot, and so needs fewer programs."""
        require_whole("slots", slots, least=1)
        self._loaded, self._slots = loaded, slots
        self._prefixes = prefixes if loaded.model.has_cache else None
        self._programs, self._span = Programs(loaded), loaded.model.extendable_span()
        self._compiler: Compiler | None = None
        fewer = {1, *(2**power for power in range(2, slots.bit_length()))} if shrinks else set()
        self._row_counts = sorted({slots, *fewer})
        self._jobs: list[Job] = []
        self._prefills: dict[Job, _Prefill] = {}
        self._rows: list[Job | None] = []  # Whose cache each row of the batch holds.
        self._cache: Cache = None
        self._capacity = 0
        self._tokens_per_step = 1
        self._owed_seconds = 0.0  # After a slow piece of a long prompt, the batch gets as much time.

    @property
    def active(self) -> int:
        return len(self._jobs)

    @property
    def free_slots(self) -> int:
        return self._slots - len(self._jobs)

    def set_weights(self, weights: Weights) -> None:
        """For the jobs to come. If they have the types and the placement of the last, nothing compiles again."""
        if self._jobs:
            raise RuntimeError("The jobs' caches are of the present weights: wait until `active` is 0.")
        self._loaded = dataclasses.replace(self._loaded, weights=dict(weights))
        self._programs.set_weights(self._loaded.weights)
        self._claim_prefixes()

    def warm_up(self) -> None:
        """Compiles the programs for sequences of up to 1,024 tokens. From then on, others compile in the background."""
        programs, start = self._programs, self._loaded.tokenizer.special.start
        capacities = programs.capacities_to(_LONGEST_WARMED)
        row_counts = self._row_counts if self._loaded.model.has_cache else []
        if self._span and self._prefixes is not None:
            for capacity in capacities:
                programs.extend(programs.empty_cache(1, capacity), [start], 0, every=False)
        else:
            for length in (2, *capacities):
                programs.prefill([start] * length, length)
        programs.choose(np.zeros(self._loaded.model.vocab_size, np.float32), programs.idle_params)
        for capacity in capacities:
            for rows in row_counts:
                self._decode(programs.empty_cache(rows, capacity), [None] * rows, 0)
        vocabulary(self._loaded.tokenizer, self._loaded.template.end_ids)
        self._compiler = Compiler(programs, row_counts, _LONGEST_WARMED)

    def close(self) -> None:
        for prefill in self._prefills.values():
            prefill.close()
        if self._compiler:
            self._compiler.close()

    def open(self, prompt: AnyPrompt) -> EncodedPrompt:
        """The slow part of `submit`. Any thread may call it, and several jobs may share what it gives."""
        return open_prompt(self._loaded, prompt)

    def submit(self, prompt: Prompt | EncodedPrompt, sampling: Sampling) -> Job:
        if not self.free_slots:
            raise RuntimeError("Every slot is taken: wait until `free_slots` is above 0.")
        self._jobs.append(Job(self._loaded, prompt, sampling))
        return self._jobs[-1]

    def cancel(self, job: Job) -> None:
        """Frees the job's slot, if it still has one."""
        self._jobs = [other for other in self._jobs if other is not job]
        if prefill := self._prefills.pop(job, None):
            prefill.close()
        self._claim_prefixes()
        self._keep_row(job)
        self._leave_row(job)
        if not self._jobs:
            self._rows, self._cache = [], None

    def step(self) -> list[tuple[Job, str]]:
        """Advances the jobs by a few tokens, and gives each with the text that it released."""
        self._claim_prefixes()
        released = dict.fromkeys(self._jobs, "")
        ready = [job for job in self._jobs if self._can_go_on(job)]
        if self._compiler and not ready:
            self._compiler.wait(_SECONDS_PER_STEP)
        others_wait = any(self._rows)
        joining = self._read([job for job in ready if job not in self._rows], released)
        if joining or others_wait:
            self._arrange(joining)
        if others_wait:  # Otherwise first tokens go out at once.
            self._advance(released)
        for job in released:
            if job.finish_reason:
                self.cancel(job)
        return list(released.items())

    def _claim_prefixes(self) -> None:
        """Another engine may have used them since, with other weights."""
        if self._prefixes is not None:
            self._prefixes.use_with(self._loaded.weights)

    def _can_go_on(self, job: Job) -> bool:
        """Takes it out of the batch if its window must slide, or if it must wait for the compiler."""
        if not job.window.room:
            job.window.slide()
            self._leave_row(job)
        # An encoder-decoder could not come back, since it would read its own response as context.
        if self._compiler is None or (job in self._rows and self._loaded.model.has_encoder):
            return True
        decodes = job.sampling.max_tokens > 1
        length = len(job.window) + (decodes and job not in self._rows)  # It joins the batch with one token more.
        if self._compiler.is_ready(length, job.awaits_scores, decodes):
            self._compiler.is_ready(length + min(_LOOKAHEAD, job.room) * decodes, decodes=decodes)
            return True
        self._keep_row(job)
        self._leave_row(job)
        return False

    def _read(self, jobs: list[Job], released: dict[Job, str]) -> dict[Job, Cache]:
        """Gives a token to each job whose window it finishes reading. Returns those that go on, with their caches."""
        joining: dict[Job, Cache] = {}
        waiting, began = [], time.perf_counter()
        for job in jobs:
            if not (job.room or job.awaits_scores):
                released[job] += job.take([])
                continue
            waiting.append(job)
            if job not in self._prefills:
                self._prefills[job] = self._prefill_for(job)
        while waiting:
            job = min(waiting, key=lambda job: self._prefills[job].unread)
            prefill = self._prefills[job]
            is_long, piece_began = prefill.unread > self._programs.piece, time.perf_counter()
            if is_long and self._owed_seconds > 0 and (joining or any(self._rows)):
                break
            prefill.advance()
            if is_long and self._prefixes is not None:
                self._owed_seconds = time.perf_counter() - piece_began - _SECONDS_PER_STEP
            if (logits := prefill.logits) is not None:
                waiting.remove(job)
                self._prefills.pop(job).close()
                released[job] += job.take(*self._programs.choose(logits, job.params)) if job.room else job.take([])
                if prefill.cache is not None and not job.finish_reason and job.room:
                    joining[job] = prefill.cache
            if self._prefixes is not None and time.perf_counter() - began > _SECONDS_PER_STEP:
                break
        return joining

    def _prefill_for(self, job: Job) -> "_Prefill":
        """Jobs that wait together with the same window read it once. With prefixes, those see to it."""
        if self._prefixes is None and not job.awaits_scores:
            for other, prefill in self._prefills.items():
                if (other.window.prompt_length, other.window.tokens) == (job.window.prompt_length, job.window.tokens):
                    return prefill
        return _Prefill(self._programs, self._span, job, self._prefixes)

    def _keep_row(self, job: Job) -> None:
        """Its last token is not in the cache yet, and a call may have written past it."""
        is_whole = min(len(job.window) + MOST_TOKENS_PER_CALL, self._loaded.model.max_len) <= self._span
        if job in self._rows and self._prefixes is not None and self._prefixes.is_on and is_whole:
            tokens = np.array(job.window.tokens[:-1])
            capacity = self._programs.capacity_for(len(tokens))
            cache = self._programs.one_row(self._cache, self._rows.index(job), capacity)
            self._prefixes.add(Prefix(tokens, cache, capacity, rewinds=True))

    def _leave_row(self, job: Job) -> None:
        self._rows = [None if other is job else other for other in self._rows]

    def _arrange(self, joining: dict[Job, Cache]) -> None:
        """Gives each joining job a row, in a batch of the smallest shape that holds everyone."""
        staying = {job: row for row, job in enumerate(self._rows) if job}
        jobs = [*staying, *joining]
        rows = next(count for count in self._row_counts if count >= len(jobs))
        capacity = self._programs.capacity_for(max(len(job.window) for job in jobs))
        if len(jobs) == len(joining) == 1 and self._can_adopt(jobs[0], capacity):
            self._rows, self._cache, self._capacity = [jobs[0]], joining[jobs[0]], capacity
            return
        moving = {job: (cache, 0) for job, cache in joining.items()}
        if (rows, capacity) != (len(self._rows), self._capacity):
            moving |= {job: (self._cache, row) for job, row in staying.items()}
            self._rows, self._capacity = [None] * rows, capacity
            self._cache = self._programs.empty_cache(rows, capacity)
        for job, source in moving.items():
            row = self._rows.index(None)
            self._rows[row] = job
            self._cache = self._programs.copy_row(self._cache, row, *source)

    def _can_adopt(self, job: Job, capacity: int) -> bool:
        """Whether the cache that it was read into has the batch's shape and no other owner, so needs no copy."""
        is_shaped = not self._loaded.model.has_encoder and self._programs.capacity_for(len(job.window) - 1) == capacity
        return is_shaped and self._prefixes is None

    def _advance(self, released: dict[Job, str]) -> None:
        jobs = {job: row for row, job in enumerate(self._rows) if job}
        rooms = [min(job.room, job.stride, self._capacity + 1 - len(job.window)) for job in jobs]
        began = time.perf_counter()
        tokens, ranking, self._cache = self._decode(self._cache, self._rows, min(self._tokens_per_step, *rooms))
        seconds = time.perf_counter() - began
        self._owed_seconds -= seconds
        pace = tokens.shape[1] / seconds
        self._tokens_per_step = min(max(round(pace * _SECONDS_PER_STEP), 1), MOST_TOKENS_PER_CALL)
        for job, row in jobs.items():
            released[job] += job.take(tokens[row].tolist(), Ranking(ranking.ids[row], ranking.logprobs[row]))

    def _decode(self, cache: Cache, rows: list[Job | None], count: int) -> tuple[np.ndarray, Ranking, Cache]:
        tokens = np.array([job.tokens[-1] if job else 0 for job in rows], np.int32)
        positions = np.array([len(job.window) - 1 if job else 0 for job in rows], np.int32)
        live = np.array([job is not None for job in rows])
        params = stack([job.params if job else self._programs.idle_params for job in rows])
        return self._programs.decode(cache, tokens, positions, live, params, count)


class _Prefill:
    """Reads a job's window into its own cache, in pieces if it can. `span` is the model's `extendable_span`."""

    def __init__(self, programs: Programs, span: int, job: Job, prefixes: PrefixCache | None) -> None:
        self._programs, self._span, self._job, self._prefixes = programs, span, job, prefixes
        self._tokens = job.window.tokens
        is_long = len(self._tokens) > LONGEST_READ_AT_ONCE
        self._in_pieces = span > 0 and (prefixes is not None or job.awaits_scores or is_long)
        self._exits = contextlib.ExitStack()
        self._report = self._exits.enter_context(
            progress("Reading the prompt" if is_long else None, len(self._tokens), "tokens")
        )
        self._is_borrowed = False  # From a prefix, whose cache nothing may write to.
        self._done = self._capacity = 0
        self._scores: list[TokenLogprob] = []
        self.cache: Cache = None
        self.logits: np.ndarray | None = None  # Those that follow the window, once it is all read.

    @property
    def unread(self) -> int:
        return len(self._tokens) - (self._done or self._reusable()[1])

    def close(self) -> None:
        self._exits.close()

    def advance(self) -> None:
        if not self._done:
            prefix, self._done = self._reusable()
            if prefix:
                self.cache, self._capacity, self.logits = prefix.cache, prefix.capacity, prefix.logits
                self._job.reused_tokens = self._job.reused_tokens if self._job.tokens else self._done
                self._is_borrowed = True
                self._report(self._done)
        if self._done < len(self._tokens):
            logits = self._read_piece() if self._in_pieces else self._read_all()
            self.logits = logits[-1].copy() if self._done == len(self._tokens) else None
        if self.logits is None:
            return
        if self._job.awaits_scores:
            self._job.take_scores(self._scores)
        if self._prefixes is not None and self.cache is not None:
            tokens, rewinds = np.array(self._tokens), self._done <= self._span
            self._prefixes.add(Prefix(tokens, self.cache, self._capacity, rewinds, self._done, self.logits))

    def _reusable(self) -> tuple[Prefix | None, int]:
        if self._prefixes is None or self._job.awaits_scores:
            return None, 0
        prefix, count = self._prefixes.longest(self._tokens)
        return (prefix, count) if self._in_pieces or count == len(self._tokens) else (None, 0)

    def _read_piece(self) -> np.ndarray:
        programs, start = self._programs, self._done
        piece = self._tokens[start : start + programs.piece]
        self._done += len(piece)
        capacity = programs.capacity_for(self._done if programs.scans_cache else len(self._tokens))
        if capacity != self._capacity or self._is_borrowed:
            self.cache = programs.one_row(self.cache, 0, capacity) if start else programs.empty_cache(1, capacity)
            self._capacity, self._is_borrowed = capacity, False
        logits, self.cache = programs.extend(self.cache, piece, start, every=self._job.awaits_scores)
        if self._job.awaits_scores:
            self._score(logits, start)
        self._report(len(piece))
        return logits

    def _read_all(self) -> np.ndarray:
        if self._job.awaits_scores:
            self._score(self._programs.logits(self._tokens), 0)
        logits, self.cache = self._programs.prefill(self._tokens, self._job.window.prompt_length)
        self._done = len(self._tokens)
        return np.asarray(logits)

    def _score(self, logits: np.ndarray, start: int) -> None:
        following = self._tokens[start + 1 : start + 1 + len(logits)]
        self._scores += self._job.scored(self._programs.rank(logits[: len(following)], following)) if following else []
