"""The fields that `Schedule.add` takes, for type checkers. ngn.d(5) describes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Literal, Required, TypedDict

from ngnd.embed.types import CascadePolicy, Duration

_Texts = str | Sequence[str]
_Parts = Mapping[str, Any]


class TargetFields(TypedDict, total=False):
    """A `target`: a handler has `key` and `args`, a file `path` and `args`, and an api the rest."""

    type: Required[Literal["handler", "file", "api"]]
    key: str
    args: Mapping[str, Any] | Sequence[str]
    path: str
    url: str
    method: str
    headers: Mapping[str, str]
    body: str


# These names are keywords in Python.
_KeywordFields = TypedDict("_KeywordFields", {"except": Any, "finally": Any}, total=False)


class TaskFields(_KeywordFields, total=False):
    """A definition as a dict."""

    key: Required[str]
    description: str
    enabled: bool
    schedule: _Texts
    expression: _Texts
    calendar: _Texts
    at: date | str | Sequence[date | str]
    every: Duration | _Parts
    after: _Texts
    watch: str | _Parts
    timezone: str
    active: _Parts
    jitter: Duration
    grace: Duration
    catch_up: Literal["none", "last", "all"]
    target: TargetFields
    command: _Texts
    steps: Sequence[_Parts]
    shell: str
    success_codes: int | Sequence[int]
    condition: _Texts
    user: str
    group: str
    cwd: str
    env: Mapping[str, str]
    env_file: _Texts
    params: _Parts
    stdin: str
    umask: str
    nice: int
    ionice: int | str
    python: str
    preload: str | Sequence[str]
    secrets: _Parts
    timeout: Duration
    kill_after: Duration
    leftovers: Literal["kill", "wait"]
    limits: _Parts
    sandbox: str | _Parts
    allow_setuid: bool
    overlap: Literal["skip", "allow", "queue", "replace"]
    requires: _Texts
    wait: Duration
    exclusive: _Texts
    lock_wait: Duration
    retry: int | _Parts
    budget: Duration
    cascade: CascadePolicy
    each_host: bool
    hosts: str | Sequence[str]
