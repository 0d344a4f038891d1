"""Registering with gin, and handing settings that are made once to whatever takes them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import gin

T = TypeVar("T", bound=Callable[..., Any])


def configurable(target: T, name: str | None = None) -> T:
    """Registers under the fixed module name `reloom`, so that moving a file breaks no gin file."""
    return gin.configurable(name or target.__name__, module="reloom")(target)


def parameters(factory: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(factory.__init__ if inspect.isclass(factory) else factory).parameters)


def wanted_settings(factory: Callable[..., Any], **shared: Any) -> dict[str, Any]:
    """The shared settings that `factory` has a parameter for, and no gin binding of its own.

    None means "your own default", so it is passed only where that is None too.
    """
    try:
        own = gin.get_bindings(factory, resolve_references=False)
    except ValueError:  # It is a plain function, unknown to gin.
        own = {}
    accepted = parameters(factory)
    return {
        name: value
        for name, value in shared.items()
        if name in accepted and name not in own and (value is not None or accepted[name].default is None)
    }


def call_with_shared(factory: Callable[..., Any], **shared: Any) -> Any:
    return factory(**wanted_settings(factory, **shared))
