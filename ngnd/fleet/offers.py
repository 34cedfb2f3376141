"""Passing a follower's fire to the hosts that may run it, if the host that made it may not."""

from __future__ import annotations

import json

from ngnd.core.chains import ChainLink, SideChain
from ngnd.core.fleet import OfferedFire
from ngnd.core.run import Run, RunRequest
from ngnd.fleet.connections import Row

_OFFERS = "WITH o AS ({rows offers: key text, at bigint, request text})"
UPDATE_OFFERS = [
    f"""{_OFFERS} INSERT INTO ngn_offers SELECT key, at, request, (SELECT turn FROM ngn_fleet)
    FROM o WHERE request IS NOT NULL ON CONFLICT DO NOTHING""",
    f"""{_OFFERS} DELETE FROM ngn_offers
    WHERE (key, scheduled_for) IN (SELECT key, at FROM o WHERE request IS NULL)""",
]

# Every host that may run one claims it, so an offer is taken up as a tick is.
READ_OFFERS = """SELECT key, scheduled_for, request, turn FROM ngn_offers o
WHERE turn > :offer_turn AND NOT EXISTS (
    SELECT 1 FROM ngn_fires f WHERE f.key = o.key AND f.scheduled_for = o.scheduled_for)
ORDER BY scheduled_for"""


def encode_offer(run: Run) -> Row:
    """The keys of its `request` are a released format."""
    request, link = run.request, run.request.link
    assert link
    stored = {
        "for_time": request.for_time,
        "params": dict(request.params or {}),
        "side_run": request.is_side_run,
        "backfill_of": request.backfill_of,
        "timed_by": link.timed_by,
        "by_hand": link.by_hand,
        "side_chain": link.side_chain and [link.side_chain.task, link.side_chain.fire_id],
        "round_turn": link.round_turn,
    }
    return {"key": run.task, "at": run.scheduled_for, "request": json.dumps(stored)}


def encode_withdrawal(run: Run) -> Row:
    """Ends the offer of a fire that is over, but that gets no row in `ngn_fires` to say so."""
    return {"key": run.task, "at": run.scheduled_for}


def decode_offer(row: Row) -> OfferedFire:
    stored = json.loads(row["request"])
    side_chain = None
    if stored["side_chain"]:
        # Negative, since the id is another host's and must not be taken for one of this host's.
        task, fire_id = stored["side_chain"]
        side_chain = SideChain(task, -abs(fire_id))
    request = RunRequest(
        "after",
        for_time=stored["for_time"],
        params=stored["params"],
        is_side_run=stored["side_run"],
        backfill_of=stored["backfill_of"],
        link=ChainLink((), stored["timed_by"], stored["by_hand"], side_chain, stored["round_turn"]),
    )
    return OfferedFire(row["key"], row["scheduled_for"], request)
