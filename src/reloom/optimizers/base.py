"""The one interface that the training step knows."""

import abc
import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
from jax import Array

from reloom.layers.specs import Specs, role_by_name

Named = dict[str, Array]


class Optimizer(abc.ABC):
    """Its state is named `SLOT.WEIGHT`, as in `mu.head.kernel`. Checkpoints hold those names, so they never change."""

    _roles: Mapping[str, str | None] = {}
    _stacked: Collection[str] = ()

    @abc.abstractmethod
    def init(self, weight: Array, name: str) -> Named:
        """The state for one weight."""

    @abc.abstractmethod
    def update(
        self, weight: Array, grad: Array, slots: Named, name: str, count: Array, rate: Array
    ) -> tuple[Array, Named]:
        """One weight and its state after an update. `count` is the number of updates before it."""

    def for_weights(self, specs: Specs, stacked: Collection[str] = ()) -> Self:
        """A copy that knows each weight's role, and which weights come with several layers along a first axis."""
        informed = copy.copy(self)
        informed._roles = {name: spec.role for name, spec in specs.items()}
        informed._stacked = stacked
        return informed

    def role(self, weight: Array, name: str) -> str:
        return self._roles.get(name) or role_by_name(name, weight.shape)

    def init_all(self, weights: Named) -> Named:
        states = {name: self._by_layer(name, lambda x, name=name: self.init(x, name))(x) for name, x in weights.items()}
        return {f"{slot}.{name}": x for name, state in states.items() for slot, x in state.items()}

    def update_all(self, weights: Named, grads: Named, slots: Named, count: Array, rate: Array) -> tuple[Named, Named]:
        own: dict[str, Named] = {name: {} for name in weights}
        for full_name, x in slots.items():
            slot, _, name = full_name.partition(".")
            own[name][slot] = x
        new_weights: Named = {}
        new_slots: Named = {}
        for name, weight in weights.items():
            update = self._by_layer(name, lambda *arrays, name=name: self.update(*arrays, name, count, rate))  # type: ignore[call-arg]
            new_weights[name], updated = update(weight, grads[name], own[name])
            new_slots |= {f"{slot}.{name}": x for slot, x in updated.items()}
        return new_weights, new_slots

    def _by_layer(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if name in self._stacked else function
