"""What the server tells its clients about the model."""

import dataclasses
import time
from typing import Any

from reloom.data.template import Template
from reloom.generation.settings import Sampling
from reloom.serving.limits import Limits


@dataclasses.dataclass(frozen=True)
class Served:
    name: str
    template: Template
    max_length: int

    def defaults(self, limits: Limits) -> Sampling:
        """The settings of a request that gives none."""
        return Sampling.of(self.template.sampling, max_tokens=min(Sampling.max_tokens, limits.max_tokens))

    def card(self, limits: Limits) -> dict[str, Any]:
        template = self.template
        purpose = {
            "mode": "text" if template.kind == "text" else "chat",
            "system": template.system,
            "history": template.history,
            "max_length": self.max_length,
            "max_tokens_limit": limits.max_tokens,
            "defaults": dataclasses.asdict(self.defaults(limits)),
        }
        identity = {"id": self.name, "object": "model", "created": int(time.time()), "owned_by": "reloom"}
        return {**identity, "trained_on": template.kind, "reloom": purpose}
