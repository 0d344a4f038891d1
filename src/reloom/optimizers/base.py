"""The one interface that the training step knows."""

import abc

from jax import Array

Named = dict[str, Array]


class Optimizer(abc.ABC):
    """Slots are named `SLOT.WEIGHT`. Checkpoints and sharding rules read those names, so they never change."""

    @abc.abstractmethod
    def init(self, weight: Array, name: str) -> Named:
        """The slots of one weight."""

    @abc.abstractmethod
    def update(
        self, weight: Array, grad: Array, slots: Named, name: str, count: Array, rate: Array
    ) -> tuple[Array, Named]:
        """One weight and its slots after an update. `count` is the number of updates before it."""

    def init_all(self, weights: Named) -> Named:
        return {f"{slot}.{name}": x for name, weight in weights.items() for slot, x in self.init(weight, name).items()}

    def update_all(self, weights: Named, grads: Named, slots: Named, count: Array, rate: Array) -> tuple[Named, Named]:
        own: dict[str, Named] = {name: {} for name in weights}
        for full_name, x in slots.items():
            slot, _, name = full_name.partition(".")
            own[name][slot] = x
        new_weights: Named = {}
        new_slots: Named = {}
        for name, weight in weights.items():
            new_weights[name], updated = self.update(weight, grads[name], own[name], name, count, rate)
            new_slots |= {f"{slot}.{name}": x for slot, x in updated.items()}
        return new_weights, new_slots
