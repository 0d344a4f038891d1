"""Continuous batching: jobs join and leave one batch between steps."""

import time

import numpy as np

from reloom.checks import require_whole
from reloom.data.examples import Prompt
from reloom.generation.job import Job
from reloom.generation.programs import MOST_TOKENS_A_CALL, Programs
from reloom.generation.sampling import SamplingParams
from reloom.generation.settings import Sampling
from reloom.layers.block import Cache
from reloom.store.loading import LoadedModel

__all__ = ["Engine", "Job"]

_SECONDS_A_STEP = 0.04  # Long enough to hide the cost of a call, short enough to stream and to cancel.
_LONGEST_WARMED = 1024


class Engine:
    """Use it from one thread. The batch has only about as many rows, and as long a cache, as its jobs need."""

    def __init__(self, loaded: LoadedModel, slots: int = 8) -> None:
        require_whole("slots", slots, least=1)
        self._loaded, self._slots = loaded, slots
        self._programs = Programs(loaded)
        self._row_counts = sorted({1, slots, *(2**power for power in range(2, slots.bit_length()))})
        self._jobs: list[Job] = []
        self._rows: list[Job | None] = []  # Whose cache each row of the batch holds.
        self._cache: Cache = None
        self._capacity = 0
        self._tokens_a_step = 1
        self._idle_params = SamplingParams.of(Sampling(temperature=0), 0, 0, np.zeros(loaded.model.vocab_size, bool))

    @property
    def active(self) -> int:
        return len(self._jobs)

    @property
    def free_slots(self) -> int:
        return self._slots - len(self._jobs)

    def warm_up(self) -> None:
        """Compiles ahead the programs for sequences of up to 1,024 tokens, so that no job waits for one."""
        model, programs = self._loaded.model, self._programs
        capacities = sorted({programs.capacity_for(length) for length in range(1, _LONGEST_WARMED + 1)})
        for length in (2, *capacities):
            programs.prefill([self._loaded.tokenizer.special.start] * length, length, self._idle_params)
        for capacity in capacities if model.has_cache else ():
            for rows in self._row_counts:
                self._decode(programs.empty_cache(rows, capacity), [None] * rows, 0)

    def submit(self, prompt: Prompt, sampling: Sampling) -> Job:
        if not self.free_slots:
            raise RuntimeError("Every slot is taken: wait until `free_slots` is above 0.")
        self._jobs.append(Job(self._loaded, prompt, sampling))
        return self._jobs[-1]

    def cancel(self, job: Job) -> None:
        """Frees the job's slot, if it still has one."""
        self._jobs = [other for other in self._jobs if other is not job]
        self._leave_row(job)
        if not self._jobs:
            self._rows, self._cache = [], None

    def step(self) -> list[tuple[Job, str]]:
        """Advances every job by a few tokens, and gives each with the text that it released."""
        released = dict.fromkeys(self._jobs, "")
        for job in self._jobs:
            if not job.window.room:
                job.window.slide()
                self._leave_row(job)
        others_wait = any(self._rows)
        joining: dict[Job, Cache] = {}
        for job in [job for job in self._jobs if job not in self._rows]:
            token, cache = self._programs.prefill(job.window.tokens, job.window.prompt_length, job.params)
            released[job] += job.take([token])
            if cache is not None and not job.finish_reason and job.room:
                joining[job] = cache
        if joining or others_wait:
            self._arrange(joining)
        if others_wait:  # Otherwise first tokens go out at once.
            for holder, tokens in zip(self._rows, self._advance(), strict=True):
                if holder:
                    released[holder] += holder.take(tokens)
        for job in released:
            if job.finish_reason:
                self.cancel(job)
        return list(released.items())

    def _leave_row(self, job: Job) -> None:
        self._rows = [None if other is job else other for other in self._rows]

    def _arrange(self, joining: dict[Job, Cache]) -> None:
        """Gives each joining job a row, in a batch of the smallest shape that holds everyone."""
        staying = {job: row for row, job in enumerate(self._rows) if job}
        jobs = [*staying, *joining]
        rows = next(count for count in self._row_counts if count >= len(jobs))
        capacity = self._programs.capacity_for(max(len(job.window) for job in jobs))
        moving = {job: (cache, 0) for job, cache in joining.items()}
        if (rows, capacity) != (len(self._rows), self._capacity):
            moving |= {job: (self._cache, row) for job, row in staying.items()}
            self._rows, self._capacity = [None] * rows, capacity
            self._cache = self._programs.empty_cache(rows, capacity)
        for job, source in moving.items():
            row = self._rows.index(None)
            self._rows[row] = job
            self._cache = self._programs.copy_row(self._cache, row, *source)

    def _advance(self) -> list[list[int]]:
        rooms = [min(job.room, self._capacity + 1 - len(job.window)) for job in self._rows if job]
        began = time.perf_counter()
        tokens, self._cache = self._decode(self._cache, self._rows, min(self._tokens_a_step, *rooms))
        pace = tokens.shape[1] / (time.perf_counter() - began)
        self._tokens_a_step = min(max(round(pace * _SECONDS_A_STEP), 1), MOST_TOKENS_A_CALL)
        return tokens.tolist()

    def _decode(self, cache: Cache, rows: list[Job | None], count: int) -> tuple[np.ndarray, Cache]:
        tokens = np.array([job.tokens[-1] if job else 0 for job in rows], np.int32)
        positions = np.array([len(job.window) - 1 if job else 0 for job in rows], np.int32)
        live = np.array([job is not None for job in rows])
        params = SamplingParams.stack([job.params if job else self._idle_params for job in rows])
        return self._programs.decode(cache, tokens, positions, live, params, count)
