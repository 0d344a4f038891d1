"""Says how two sets of named arrays differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """One line for each difference in names, shapes and types."""

    def describe(array: Any) -> str:
        return f"{np.dtype(array.dtype).name}{list(array.shape)}" if array is not None else "absent"

    pairs = {name: (describe(stored.get(name)), describe(wanted.get(name))) for name in sorted({*stored, *wanted})}
    return [f"{name}: stored {have}, expected {want}" for name, (have, want) in pairs.items() if have != want]


def summarise(problems: list[str], limit: int = 8) -> str:
    rest = [f"and {len(problems) - limit} more"] if len(problems) > limit else []
    return "".join(f"\n  {line}" for line in [*problems[:limit], *rest])
