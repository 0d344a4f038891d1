"""Ways to make a heavy import cheap."""

import contextlib
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any


class Deferred(types.ModuleType):
    """Stands in for a module. It has the `known` attributes at once, and calls `load` with its name for any other."""

    def __init__(self, name: str, load: Callable[[str], Any], **known: Any) -> None:
        super().__init__(name)
        vars(self).update(known, __load__=load)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__load__(self.__name__), name)


@contextlib.contextmanager
def sparing_the_collector() -> Iterator[None]:
    """These imports make half a million lasting objects, which each full collection would walk again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
