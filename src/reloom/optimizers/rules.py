"""AdamW and Muon, on Optax's update rules."""

import jax.numpy as jnp
import optax
from jax import Array

from reloom.checks import require_above_zero, require_share
from reloom.config.registry import configurable
from reloom.optimizers.base import Named, Optimizer


class _Decoupled(Optimizer):
    """Adam, with decoupled weight decay on all but norms and biases."""

    def __init__(self, b1: float, b2: float, eps: float, weight_decay: float) -> None:
        for name, beta in (("b1", b1), ("b2", b2)):
            require_share(f"{type(self).__name__}.{name}", beta)
        require_above_zero(f"{type(self).__name__}.eps", eps)
        require_above_zero(f"{type(self).__name__}.weight_decay", weight_decay or None)
        self._adam = optax.scale_by_adam(b1, b2, eps)
        self._weight_decay = weight_decay

    def init(self, weight: Array, name: str) -> Named:
        return {"mu": jnp.zeros_like(weight), "nu": jnp.zeros_like(weight)}

    def update(
        self, weight: Array, grad: Array, slots: Named, name: str, count: Array, rate: Array
    ) -> tuple[Array, Named]:
        direction, state = self._adam.update(grad, optax.ScaleByAdamState(count, slots["mu"], slots["nu"]))
        return self._descend(weight, name, direction, rate), {"mu": state.mu, "nu": state.nu}

    def _descend(self, weight: Array, name: str, direction: Array, rate: Array) -> Array:
        decays = self.role(weight, name) != "vector"
        return weight - rate * (direction + self._weight_decay * weight if decays else direction)


@configurable
class AdamW(_Decoupled):
    def __init__(self, b1: float = 0.9, b2: float = 0.95, eps: float = 1e-8, weight_decay: float = 0.1) -> None:
        super().__init__(b1, b2, eps, weight_decay)


@configurable
class Muon(_Decoupled):
    """Orthogonalised momentum (Jordan et al., 2024) for the blocks' matrices and adapters, and AdamW for the rest.

    The matrices' learning rate is `matrix_rate` times the schedule's. An adapter's entries move by about
    `adapter_rate` times the schedule's, whatever its shape.
    """

    def __init__(
        self,
        matrix_rate: float = 4.0,
        momentum: float = 0.95,
        b1: float = 0.9,
        b2: float = 0.95,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        adapter_rate: float = 0.2,
    ) -> None:
        super().__init__(b1, b2, eps, weight_decay)
        require_above_zero("Muon.matrix_rate", matrix_rate)
        require_above_zero("Muon.adapter_rate", adapter_rate)
        require_share("Muon.momentum", momentum)
        self._muon = optax.contrib.scale_by_muon(beta=momentum)
        self._matrix_rate, self._adapter_rate = matrix_rate, adapter_rate

    def init(self, weight: Array, name: str) -> Named:
        is_hidden = self.role(weight, name) in ("matrix", "adapter")
        return {"momentum": jnp.zeros_like(weight)} if is_hidden else super().init(weight, name)

    def update(
        self, weight: Array, grad: Array, slots: Named, name: str, count: Array, rate: Array
    ) -> tuple[Array, Named]:
        if "momentum" not in slots:
            return super().update(weight, grad, slots, name, count, rate)
        direction, state = self._muon.update(grad, self._muon.init(weight)._replace(count=count, mu=slots["momentum"]))
        inputs, outputs = weight.shape
        if self.role(weight, name) == "adapter":
            direction, rate = direction * max(inputs, outputs) ** 0.5, rate * self._adapter_rate
        else:
            direction, rate = direction * max(1, outputs / inputs) ** 0.5, rate * self._matrix_rate
        return self._descend(weight, name, direction, rate), {"momentum": state.mu}
