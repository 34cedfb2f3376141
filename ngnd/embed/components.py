"""Checking and building what a program gives to a schedule: a source, parser, hook or coordinator.

Each of these components may be an object, a class, or (if it needs only one method) a function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ngnd.runtime.registry import wants_context


def check_component(component: object, description: str, *methods: str) -> None:
    """Raise TypeError unless the component has these methods, or is a function that will do."""
    if all(callable(getattr(component, method, None)) for method in methods):
        return
    function_will_do = len(methods) == 1
    if function_will_do and callable(component) and not isinstance(component, type):
        return
    required = " and ".join(f"{method}()" for method in methods)
    alternative = ", or a function" if function_will_do else ""
    raise TypeError(f"{description} is a class or an object with {required}{alternative}")


def instantiate(component: Any, context: object) -> Any:
    """Construct a component that is a class, with the context if it requires an argument."""
    if not isinstance(component, type):
        return component
    return component(context) if wants_context(component) else component()


def method_of(component: Any, name: str) -> Callable[..., Any]:
    """The component's method of this name, or the component itself if it is a function."""
    method: Callable[..., Any] = getattr(component, name, component)
    return method
