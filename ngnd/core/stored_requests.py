"""The stored form of a run's request, which the ledger and the run's supervisor both keep.

The keys are a released format, and follow the rules in store/records.py.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from ngnd.core.chains import Blocker, ChainLink, SideChain
from ngnd.core.run import ResumePoint, RunRequest
from ngnd.core.watch import WatchedFile

Stored = dict[str, Any]


class StoredResumePoint(TypedDict):
    """A step and the outputs before it, under their stored names."""

    step: str
    outputs: Mapping[str, str]
    digest: str | None


class StoredRequest(TypedDict):
    """The parts of a request that are no columns of the history, less the caller's variables."""

    requester_uid: NotRequired[int | None]
    given_params: NotRequired[Mapping[str, str] | None]
    alone: NotRequired[bool | None]
    watched_file: NotRequired[Sequence[Any] | None]
    backfill_of: NotRequired[str | None]
    link: NotRequired[Stored | None]
    blocked_by: NotRequired[Stored | None]
    from_step: NotRequired[StoredResumePoint | None]


def encode_request(request: RunRequest) -> StoredRequest:
    return {
        "requester_uid": request.requester_uid,
        "given_params": request.params,
        "alone": request.alone or None,
        "watched_file": request.file,
        "backfill_of": request.backfill_of,
        "link": _encode_link(request.link),
        "blocked_by": encode_blocker(request.blocked_by),
        "from_step": encode_resume_point(request.resume),
    }


def decode_request(run: Mapping[str, Any]) -> RunRequest:
    """The request of a stored run, which has the history's columns beside a `StoredRequest`."""
    for_time = run.get("for_time")
    return RunRequest(
        cause=run["trigger"],
        requester_uid=run.get("requester_uid"),
        for_time=None if for_time == run["scheduled_for"] else for_time,
        params=run.get("given_params"),
        is_side_run=run.get("side_run", False),
        alone=bool(run.get("alone")),
        backfill_of=run.get("backfill_of"),
        link=_decode_link(run.get("link")),
        blocked_by=decode_blocker(run.get("blocked_by")),
        env=run.get("env"),
        file=WatchedFile(*file) if (file := run.get("watched_file")) else None,
        resume=decode_resume_point(run.get("from_step")),
    )


def encode_resume_point(point: ResumePoint | None) -> StoredResumePoint | None:
    if point is None:
        return None
    return {"step": point.step, "outputs": dict(point.outputs), "digest": point.digest}


def decode_resume_point(stored: StoredResumePoint | None) -> ResumePoint | None:
    if stored is None:
        return None
    return ResumePoint(stored["step"], tuple(stored["outputs"].items()), stored.get("digest"))


def encode_blocker(blocker: Blocker | None) -> Stored | None:
    if blocker is None:
        return None
    return {
        "task": blocker.task,
        "run": blocker.run_id,
        "skip_reason": blocker.skip_reason,
        "asked_for": blocker.asked_for,
    }


def decode_blocker(stored: Stored | None) -> Blocker | None:
    if stored is None:
        return None
    return Blocker(stored["task"], stored["run"], stored["skip_reason"], stored["asked_for"])


def _encode_link(link: ChainLink | None) -> Stored | None:
    if link is None:
        return None
    return {
        "runs": link.upstream_runs,
        "timed_by": link.timed_by,
        "by_hand": link.by_hand,
        "side_chain": link.side_chain and [link.side_chain.task, link.side_chain.fire_id],
        "round_turn": link.round_turn,
    }


def _decode_link(stored: Stored | None) -> ChainLink | None:
    if stored is None:
        return None
    return ChainLink(
        upstream_runs=tuple(stored["runs"]),
        timed_by=stored["timed_by"],
        by_hand=stored["by_hand"],
        side_chain=stored["side_chain"] and SideChain(*stored["side_chain"]),
        round_turn=stored["round_turn"],
    )
