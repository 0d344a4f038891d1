"""What the hosts of a run say to each other outside the training step. On one host, all of it is trivial.

Messages go through the key-value store of JAX's coordinator, so they compile nothing and may take any time.
Every host must make the same calls in the same order.
"""

import contextlib
import importlib
import itertools
import json
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from reloom.errors import ReloomError, RunError, UserError

T = TypeVar("T")

_POLL_MILLISECONDS = 1000  # Python handles signals only between two waits.
_DEPARTURES = "reloom/left/"
_rounds = itertools.count()


def host_index() -> int:
    return sys.modules["jax"].process_index() if _client() else 0


def host_count() -> int:
    return sys.modules["jax"].process_count() if _client() else 1


def is_chief() -> bool:
    return host_index() == 0


def exchange(value: Any) -> list[Any]:
    """Gives every host each host's JSON value, in host order."""
    if host_count() == 1:
        return [value]
    client, turn = _client(), next(_rounds)
    client.key_value_set(f"reloom/{turn}/{host_index()}", json.dumps(value))
    values = [json.loads(_wait_for(f"reloom/{turn}/{host}")) for host in range(host_count())]
    if turn:  # All have written to this turn, so all have finished reading the one before.
        client.key_value_delete(f"reloom/{turn - 1}/{host_index()}")
    return values


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Ends when all hosts have run the block. If it fails on one, it fails on all."""
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, ReloomError) else f"{type(error).__name__}: {error}"
        exchange({"message": message, "fixable": isinstance(error, UserError)})
        raise
    for host, failure in enumerate(exchange(None)):
        if failure:
            raise (UserError if failure["fixable"] else RunError)(f"on host {host}: {failure['message']}")


@contextlib.contextmanager
def chief_first() -> Iterator[None]:
    """The chief runs the block while the others wait, and then they run it. It must not talk to other hosts."""
    if is_chief():
        with together():
            yield
        _meet()
    else:
        _meet()
        with together():
            yield


def from_chief(action: Callable[[], T]) -> T:
    """Runs `action` on the chief alone, and gives every host its JSON result or its failure."""
    with together():
        result = action() if is_chief() else None
    return exchange(result)[0]


def require_agreement(facts: Mapping[str, str]) -> None:
    first, *others = exchange(dict(facts))
    for host, theirs in enumerate(others, start=1):
        differences = [
            f"  {name}: {first.get(name, 'unset')} on host 0, {theirs.get(name, 'unset')} on host {host}"
            for name in sorted(first.keys() | theirs.keys())
            if first.get(name) != theirs.get(name)
        ]
        if differences:
            remedy = "Run the same command, with the same config and data files, on every host."
            raise UserError("\n".join(["the hosts disagree:", *differences, remedy]))


class Meeting:
    """A series of barriers of its own, so that a background thread can use it. All hosts give it the same new name."""

    def __init__(self, name: str) -> None:
        self._name, self._rounds, self._turn = name, itertools.count(), threading.Lock()
        self._failure: str | None = None

    def attend(self, failure: str | None = None) -> None:
        """One host's `failure` ends the series, and is raised for all who attend without one."""
        with self._turn:
            if host_count() > 1 and not self._failure:
                prefix = f"reloom/{self._name}/{next(self._rounds)}/"
                _client().key_value_set(f"{prefix}{host_index()}", json.dumps(failure))
                for host in range(host_count()):
                    if text := json.loads(_wait_for(f"{prefix}{host}")):
                        self._failure = f"on host {host}: {text}"
            self._failure = self._failure or failure
        if self._failure and not failure:
            raise RunError(self._failure)


def announce_departure() -> None:
    """Tells hosts that are waiting for this one's next message that it will not come."""
    if client := _client():
        client.key_value_set(f"{_DEPARTURES}{host_index()}", "left", allow_overwrite=True)


def _meet() -> None:
    with together():
        pass


def _wait_for(key: str) -> str:
    client, sender = _client(), key.rpartition("/")[2]
    has_left = False
    while True:
        try:
            return client.blocking_key_value_get(key, _POLL_MILLISECONDS)
        except sys.modules["jax"].errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        if has_left:  # Known before the last wait, so its message cannot still be on the way.
            raise RunError(f"host {sender} has stopped; its own output says why. Run the command again on every host.")
        has_left = f"{_DEPARTURES}{sender}" in dict(client.key_value_dir_get(_DEPARTURES))


def _client() -> Any:
    """The connection to the coordinator, if any. Commands that need no JAX must not load it to find out."""
    if "jax" not in sys.modules or not importlib.import_module("jax").distributed.is_initialized():
        return None
    from reloom.compat import jax_clusters

    return jax_clusters.coordinator_client()
