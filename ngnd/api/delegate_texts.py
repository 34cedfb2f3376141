"""Taking other tasks out of the texts that the scheduler writes about a delegate's task."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from ngnd.api.history import Row
from ngnd.core.faults import REJECTED, decode_faults, encode_fault, rejection_detail
from ngnd.core.problem import Problem

# Those that `ngn show` needs. Others, such as `after` and `access`, are left out.
_SHOWN_FIELDS = ("command", "target", "steps", "shell", "user", "cwd", "timeout", "limits")

_AFTER = "after "
_BLOCKED = re.compile(r'"(?P<key>.*)" (?P<outcome>failed|did not run)', re.DOTALL)
_LOCK_HELD = '" is held'  # what follows names the holder


class DelegateTexts:
    """Rewrites texts so that they name only the tasks for which `is_visible` is true.

    `problems_of` gives the rows of `problems` that the delegate sees for a key and its file.
    """

    def __init__(
        self, is_visible: Callable[[str], bool], problems_of: Callable[[str, str], list[Row]]
    ) -> None:
        self._is_visible = is_visible
        self._problems_of = problems_of

    def explanation(self, text: str | None) -> str | None:
        """Why a run waits or was skipped: a reason, a detail, or the two together."""
        if text is None:
            return None
        before, held, _ = text.partition(_LOCK_HELD)
        if (blocked := _BLOCKED.match(text)) and not self._is_visible(blocked["key"]):
            return f"another task {blocked['outcome']}"
        return before + held

    def detail(self, skip_reason: str | None, detail: str | None) -> str | None:
        """The `detail` of a run that has not started."""
        if skip_reason and (
            _LOCK_HELD in skip_reason or self.explanation(skip_reason) != skip_reason
        ):
            return None
        return self.explanation(detail)

    def schedule(self, label: str) -> str:
        """The `schedule` of a follower. It does not even say how many tasks are left out."""
        keys = label.removeprefix(_AFTER).split(", ")
        shown = [key for key in keys if self._is_visible(key)]
        return _AFTER + ", ".join(shown if shown == keys else [*shown, "other work"])

    def faults(self, stored: str, key: str, file: str) -> str:
        shown = []
        for fault in decode_faults(json.loads(stored)):
            if fault.kind == REJECTED:
                detail = rejection_detail([Problem(**row) for row in self._problems_of(key, file)])
            else:
                detail = self.explanation(fault.detail) or ""
            is_known = fault.upstream is not None and self._is_visible(fault.upstream)
            upstream = fault.upstream if is_known else None
            shown.append(encode_fault(fault._replace(detail=detail, upstream=upstream)))
        return json.dumps(shown)


def shown_definition(definition: str) -> str:
    fields = json.loads(definition)
    return json.dumps({name: fields[name] for name in _SHOWN_FIELDS if name in fields})


def shown_problem(field: str | None, message: str) -> str:
    """The messages about `after` and `key` can name other tasks, or their files."""
    if field == "after":
        return "must name other tasks that exist, and make no cycle"
    if field == "key" and " is already defined at " in message:
        return "is taken; give this task another key"
    return message
