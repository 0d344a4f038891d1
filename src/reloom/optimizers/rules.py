"""The interface that the training step knows, and behind it AdamW, Muon and Trax's own optimizers."""

import abc
import collections
import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from reloom.checks import require_above_zero, require_share
from reloom.config.registry import configurable
from reloom.layers.base import prefixed
from reloom.layers.specs import Spec, Specs, role_by_name
from reloom.parallel.gathering import map_whole_matrices
from reloom.parallel.sharding import partition

Named = dict[str, Array]
_POWER_DECAY, _LEAST_POWER, _TINY = 0.95, 0.01, 1e-30
_BALANCED_STEP = 1.35  # Times an orthogonal one. A balanced step disturbs the model less, so it can be longer.


class Optimizer(abc.ABC):
    """Its state is named `SLOT.WEIGHT`, as in `mu.head.kernel`. Checkpoints hold those names, so they never change."""

    _specs: Mapping[str, Spec] = {}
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
        """A copy that knows each weight's spec, and which weights come with several layers along a first axis."""
        informed = copy.copy(self)
        informed._specs, informed._stacked = specs, stacked
        return informed

    def role(self, weight: Array, name: str) -> str:
        return (self._specs[name].role if name in self._specs else None) or role_by_name(name, weight.shape)

    def init_all(self, weights: Named) -> Named:
        states = {name: self._by_layer(name, lambda x, name=name: self.init(x, name))(x) for name, x in weights.items()}
        return {f"{slot}.{name}": x for name, state in states.items() for slot, x in state.items()}

    def update_all(self, weights: Named, grads: Named, slots: Named, count: Array, rate: Array) -> tuple[Named, Named]:
        own = _by_weight(slots)
        new_weights: Named = {}
        new_slots: Named = {}
        for name, weight in weights.items():
            update = self._by_layer(name, lambda *arrays, name=name: self.update(*arrays, name, count, rate))  # type: ignore[call-arg]
            new_weights[name], updated = update(weight, grads[name], own[name])
            new_slots |= {f"{slot}.{name}": x for slot, x in updated.items()}
        return new_weights, new_slots

    def _by_layer(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if name in self._stacked else function


def _by_weight(slots: Named) -> dict[str, Named]:
    own = collections.defaultdict[str, Named](dict)
    for full_name, x in slots.items():
        slot, _, name = full_name.partition(".")
        own[name][slot] = x
    return own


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
    `adapter_rate` times the schedule's, whatever its shape. `balance_adapters` gives a smaller step to a channel
    whose gradient is usually large: a pretrained model has a few that would otherwise choose the whole direction.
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
        balance_adapters: bool = False,
    ) -> None:
        super().__init__(b1, b2, eps, weight_decay)
        require_above_zero("Muon.matrix_rate", matrix_rate)
        require_above_zero("Muon.adapter_rate", adapter_rate)
        require_share("Muon.momentum", momentum)
        self._momentum = momentum
        self._matrix_rate, self._adapter_rate = matrix_rate, adapter_rate
        self._balances = balance_adapters

    def init(self, weight: Array, name: str) -> Named:
        if self._balances and self.role(weight, name) == "adapter":
            return {"momentum": jnp.zeros_like(weight), "power": _by_channel(jnp.zeros_like(weight), name)}
        is_hidden = self.role(weight, name) in ("matrix", "adapter")
        return {"momentum": jnp.zeros_like(weight)} if is_hidden else super().init(weight, name)

    def update(
        self, weight: Array, grad: Array, slots: Named, name: str, count: Array, rate: Array
    ) -> tuple[Array, Named]:
        if "momentum" not in slots:
            return super().update(weight, grad, slots, name, count, rate)
        ahead, scale, new_slots = self._look_ahead(grad, slots, name, count)
        direction, slots = slots["direction"] if "direction" in slots else _orthogonalised(ahead), new_slots
        if "power" in slots:
            direction *= scale
            direction *= _BALANCED_STEP * min(grad.shape) ** 0.5 / (jnp.linalg.norm(direction) + _TINY)
        inputs, outputs = weight.shape
        if self.role(weight, name) == "adapter":
            direction, rate = direction * max(inputs, outputs) ** 0.5, rate * self._adapter_rate
        else:
            direction, rate = direction * max(1, outputs / inputs) ** 0.5, rate * self._matrix_rate
        return self._descend(weight, name, direction, rate), slots

    def update_all(self, weights: Named, grads: Named, slots: Named, count: Array, rate: Array) -> tuple[Named, Named]:
        """The directions of matrices that are split over devices are found together, and handed to `update`."""
        ahead, own, sizes = {}, _by_weight(slots), jax.sharding.get_abstract_mesh().shape
        known = {name: spec for name, spec in self._specs.items() if sizes and "momentum" in own[name]}
        splits = {name: partition(spec.shape, spec.axes or (), sizes) for name, spec in known.items()}
        for name in filter(lambda name: any(splits[name]), splits):
            look_ahead = self._by_layer(name, functools.partial(self._look_ahead, name=name, count=count))
            ahead[name] = look_ahead(grads[name], own[name])[0]
        directions = prefixed("direction", map_whole_matrices(_orthogonalised, ahead, splits))
        return super().update_all(weights, grads, slots | directions, count, rate)

    def _look_ahead(self, grad: Array, slots: Named, name: str, count: Array) -> tuple[Array, Array | float, Named]:
        """Nesterov's momentum, times the scale of each channel; that scale; and the next state."""
        beta, unbiased = self._momentum, optax.tree.bias_correction
        state = {"momentum": optax.tree.update_moment(grad, slots["momentum"], beta, 1)}
        ahead = beta * unbiased(state["momentum"], beta, count + 2) + (1 - beta) * unbiased(grad, beta, count + 1)
        if "power" not in slots:
            return ahead, 1.0, state
        # To balance them, each channel is divided by the fourth root of its mean squared gradient.
        power = _POWER_DECAY * slots["power"] + (1 - _POWER_DECAY) * _by_channel(grad * grad, name)
        scale = (power / (power.mean() + _TINY) + _LEAST_POWER) ** -0.25
        return ahead * scale, scale, state | {"power": power}


def _orthogonalised(matrix: Array) -> Array:
    """Without momentum, Optax's rule is the Newton-Schulz iteration alone, which has no public name."""
    rule = optax.contrib.scale_by_muon(beta=0.0, nesterov=False)
    return rule.update(matrix, rule.init(matrix))[0]


def _by_channel(factor: Array, name: str) -> Array:
    """The mean over an adapter's rank."""
    return factor.mean(1 if name.endswith("lora_a") else 0, keepdims=True)


class StockOptimizer(Optimizer):
    """One of Trax's own, such as Adafactor. Its state has no names, so the slots are numbered."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def init(self, weight: Array, name: str) -> Named:
        return _numbered(self._optimizer.init(weight))

    def update(
        self, weight: Array, grad: Array, slots: Named, name: str, count: Array, rate: Array
    ) -> tuple[Array, Named]:
        layout = jax.tree.structure(jax.eval_shape(self._optimizer.init, weight))
        own = jax.tree.unflatten(layout, [slots[f"slot{index}"] for index in range(len(slots))])
        settings = {**self._optimizer.opt_params, "learning_rate": rate}
        weight, own = self._optimizer.update(count, grad, weight, own, settings)
        return weight, _numbered(own)

    def update_all(self, weights: Named, grads: Named, slots: Named, count: Array, rate: Array) -> tuple[Named, Named]:
        if (limit := self._optimizer._clip_grad_norm) is not None:
            grads, _ = optax.clip_by_global_norm(limit).update(grads, optax.EmptyState())
        return super().update_all(weights, grads, slots, count, rate)


def _numbered(slots: Any) -> Named:
    return {f"slot{index}": x for index, x in enumerate(jax.tree.leaves(slots))}
