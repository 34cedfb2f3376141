"""`ctx`, as a handler is given it."""

from __future__ import annotations

import json

from ngnd.runtime.context import TaskMeta
from ngnd.runtime.run_info import RunInfo

TYPE_CHECKING = False  # spares each job the import of typing
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from ngnd.core.messages import JobContext


class HandlerContext:
    """A handler's tokens, and the facts of its run. A token hides a fact of the same name.

    The facts are worked out when they are first used, since most handlers use few of them.
    """

    __slots__ = ("__dict__", "_describe_run")

    if TYPE_CHECKING:
        args: dict[str, Any]
        params: Mapping[str, str]
        run: RunInfo
        meta: TaskMeta

    def __init__(
        self, describe_run: Callable[[], JobContext], tokens: Mapping[str, object] = {}
    ) -> None:
        self._describe_run = describe_run
        vars(self).update(tokens)

    def __getattr__(self, name: str) -> Any:
        if name not in _FACTS:
            known = ", ".join(sorted({*vars(self), *_FACTS}))
            raise AttributeError(f"ctx has no token {name!r}; it has {known}")
        # Through `setdefault`, so that two threads that ask at once get the same object.
        return vars(self).setdefault(name, _FACTS[name](self._describe_run()))

    def _abort(self) -> None:
        if isinstance(run := self.run, RunInfo):  # a token may have that name
            run.signal._terminate()


def _run_info(context: JobContext) -> RunInfo:
    run = RunInfo(context)
    run._start_budget()
    return run


_FACTS: dict[str, Callable[[JobContext], object]] = {
    "args": lambda context: json.loads(context["target"].get("args") or "{}"),
    "params": lambda context: dict(context.get("params", {})),
    "run": _run_info,
    "meta": TaskMeta,
}
