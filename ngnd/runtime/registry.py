"""Handlers by name. A definition is text, so it can only name the code that it wants run."""

from __future__ import annotations

from types import FunctionType

from ngnd.runtime.calling import CO_VARARGS, is_async

TYPE_CHECKING = False  # spares each job the import of typing
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable, Mapping, Sequence
    from contextlib import ExitStack
    from typing import Any, overload

    from ngnd.runtime.handler_context import HandlerContext

    Injects = Mapping[str, Callable[[], object]]
    Function = Callable[[Any], object] | Callable[[], object]


def checked_injects(injects: Injects) -> dict[str, Callable[[], object]]:
    if not hasattr(injects, "items"):
        raise TypeError(f'tokens go in a mapping, such as {{"db": Database}}, not {injects!r}')
    for name, token in injects.items():
        if not (isinstance(name, str) and callable(token)):
            raise TypeError(
                f"token {name!r} needs a name and a class or function that builds it;"
                " for an object that you already have, write lambda: the_object"
            )
    return dict(injects)


def wants_context(function: Callable[..., object]) -> bool:
    """Whether to pass a context to a user's function. Not if it needs no arguments."""
    if type(function) is FunctionType and not vars(function):  # avoids importing inspect
        code = function.__code__
        defaults = len(function.__defaults__ or ()) + len(function.__kwdefaults__ or ())
        return code.co_argcount + code.co_kwonlyargcount > defaults or bool(
            code.co_flags & CO_VARARGS
        )
    from inspect import signature

    try:
        parameters = signature(function).parameters.values()
    except ValueError:  # a built-in with no signature
        return False
    return any(
        parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        for parameter in parameters
    )


class RegisteredHandler:
    """A function and the tokens that it needs."""

    __slots__ = ("_injects", "function", "is_async", "wants_context")

    def __init__(self, function: Function, injects: Injects) -> None:
        if not callable(function):
            raise TypeError(f"a handler is a function, not {function!r}")
        self.function: Callable[..., Any] = function
        self._injects = checked_injects(injects)
        self.is_async = is_async(function)
        self.wants_context = bool(injects) or wants_context(function)

    def __call__(
        self,
        context: HandlerContext | None = None,
        around: Sequence[Callable[[], object]] = (),
        loop: AbstractEventLoop | None = None,
    ) -> object:
        """Run the function inside `around` and its own tokens. The result may be awaitable.

        `context` is None unless it `wants_context`. A sync handler enters async tokens on `loop`.
        """
        arguments = () if context is None else (context,)
        if not (around or self._injects):
            return self.function(*arguments)
        if self.is_async:
            return self._call_async(arguments, around)
        from ngnd.runtime import tokens  # most handlers need neither it nor contextlib

        with tokens.ExitStack() as stack:
            for factory in around:
                tokens.enter(stack, factory(), loop)
            for name, token in self._injects.items():
                setattr(context, name, tokens.enter(stack, token(), loop))
            result = self.function(*arguments)
            if hasattr(type(result), "__await__"):  # the work is still to come
                return _await_inside(stack.pop_all(), result)
            return result
        return None  # a token has suppressed the error

    async def _call_async(
        self, arguments: tuple[HandlerContext, ...], around: Sequence[Callable[[], object]]
    ) -> object:
        from ngnd.runtime import tokens

        async with tokens.AsyncExitStack() as stack:
            for factory in around:
                await tokens.enter_async(stack, factory())
            for name, token in self._injects.items():
                setattr(arguments[0], name, await tokens.enter_async(stack, token()))
            return await self.function(*arguments)
        return None  # a token has suppressed the error


async def _await_inside(stack: ExitStack, awaitable: Any) -> object:
    with stack:
        return await awaitable
    return None


class Registry:
    """`Registry(key, handler)` or `Registry(key, tokens, handler)` declares one handler.

    `add` joins registries into a new one, and changes none of them.
    """

    __slots__ = ("_handlers",)

    if TYPE_CHECKING:

        @overload
        def __init__(self, key: str, handler: Function, /) -> None: ...
        @overload
        def __init__(self, key: str, injects: Injects, handler: Function, /) -> None: ...

    def __init__(self, key: str, /, *parts: Any) -> None:
        if not (isinstance(key, str) and key and len(parts) in (1, 2)):
            raise TypeError("write Registry(key, handler) or Registry(key, tokens, handler)")
        self._handlers = {key: RegisteredHandler(parts[-1], parts[0] if len(parts) == 2 else {})}

    @classmethod
    def empty(cls) -> Registry:
        registry = object.__new__(cls)
        registry._handlers = {}
        return registry

    def add(self, *others: Registry) -> Registry:
        """Also `Registry.add(first)`. Of two handlers with one key, the later wins."""
        joined = Registry.empty()
        for each in (self, *others):
            if not isinstance(each, Registry):
                raise TypeError(f"add takes Registry(key, handler), not {each!r}")
            joined._handlers.update(each._handlers)
        return joined

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(self._handlers)

    @property
    def key(self) -> str:
        if len(self._handlers) != 1:
            raise AttributeError("only a registry of one handler has a key; see keys")
        return self.keys[0]

    def resolve(self, key: str) -> RegisteredHandler | None:
        return self._handlers.get(key)

    def __repr__(self) -> str:
        return f"<Registry of {', '.join(self._handlers) or 'nothing'}>"
