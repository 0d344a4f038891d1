"""metrics.jsonl: one JSON object a report, in the order of the steps, and never two for one step."""

import json
import math
from collections.abc import Mapping
from typing import Any

from etils import epath

from reloom.parallel.hosts import is_chief
from reloom.store.files import is_remote, read_if_present, write_atomically

Report = dict[str, Any]


class MetricsLog:
    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self._last_step: int | None = None  # Known once this object has left the file ending in a whole line.

    def read(self) -> list[Report]:
        """Leaves out a line that a kill or a full disk cut short."""
        reports = {}
        for line in (read_if_present(self.path) or b"").splitlines():
            try:
                report = json.loads(line)
                reports[int(report["step"])] = report
            except (ValueError, KeyError, TypeError):
                continue
        return [reports[step] for step in sorted(reports)]

    def append(self, report: Mapping[str, Any]) -> None:
        """Replaces an earlier report of the same step. JSON has no NaN, so figures that are not finite are left out."""
        if not is_chief():
            return
        line = {name: value for name, value in report.items() if not isinstance(value, float) or math.isfinite(value)}
        step, last_step = line["step"], self._last_step
        if last_step is None or step <= last_step or is_remote(self.path):
            others = [other for other in self.read() if other["step"] != step]
            self._rewrite(sorted([*others, line], key=lambda other: other["step"]))
            return
        self._last_step = None
        with open(self.path, "ab") as file:
            file.write(_encode(line))
        self._last_step = step

    def truncate_after(self, step: int) -> None:
        """Forgets the steps that a resumed run is about to take again."""
        if is_chief() and self.path.exists():
            self._rewrite([report for report in self.read() if report["step"] <= step])

    def _rewrite(self, reports: list[Report]) -> None:
        write_atomically(self.path, b"".join(map(_encode, reports)))
        self._last_step = reports[-1]["step"] if reports else -1


def _encode(report: Report) -> bytes:
    return (json.dumps(report) + "\n").encode()
