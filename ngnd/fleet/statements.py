"""Every rule of the fleet, as SQL that both databases run. Each may safely be sent twice.

A fire's row is `pending` while its host waits for another run or for a lock, and `running` from
the claim until its last attempt ends. Both are holds. A skipped row that has no `run_id` only says
that nobody has run the fire so far: a claim may still replace it.

A `member` is one scheduler across its restarts, and a `process` is one start of it. Each
transaction that writes takes the next `turn`, so turns put the fleet's changes in order.
"""

from __future__ import annotations

from ngnd.core.policy import CLOCK_CORRECTION_MS
from ngnd.core.run import ALL_TASKS, MANUAL_CAUSES, PAUSED, STILL_RUNNING, UNCLAIMED, lock_held
from ngnd.fleet.schema import OPEN

# A host whose clock is further ahead would run everybody's fires early.
MAX_CLOCK_AHEAD_MS = 300_000

TURN = "(SELECT turn FROM ngn_fleet)"
ALIVE = "stopped = 0 AND seen_at > {now} - :silent_after_ms"
SILENT = f"member NOT IN (SELECT member FROM ngn_hosts WHERE {ALIVE})"
# A time later than this was written under a clock that was wrong.
_LATEST_VALID = f"{{now}} + {CLOCK_CORRECTION_MS}"
_BY_HAND = f"b.trigger IN ({', '.join(map(repr, MANUAL_CAUSES))})"

# Whether the fire `f` is no longer that of the run `b`, which may then change nothing shared.
GIVEN_UP = """(f.run_id IS NOT NULL
    AND (f.member != :member OR f.run_id != b.run_id OR coalesce(f.reason, '') = 'lost'))"""
GIVEN_UP_MESSAGE = "the fleet has given this run up as lost"

TAKE_TURN = "UPDATE ngn_fleet SET turn = turn + 1"

# A host numbers its exchanges. One that arrives after a later one has an outdated list of holds,
# so it sets `serial` to 0, which breaks a CHECK constraint and rolls back its transaction.
CHECK_IN = """
INSERT INTO ngn_hosts VALUES (:member, :host, :version, {now}, :stopped, :serial, :labels)
ON CONFLICT (member) DO UPDATE
SET version = excluded.version, seen_at = excluded.seen_at, stopped = excluded.stopped,
    labels = excluded.labels,
    serial = CASE WHEN ngn_hosts.serial < excluded.serial THEN excluded.serial ELSE 0 END"""
LAST_SERIAL = "SELECT coalesce(max(serial), 0) AS serial FROM ngn_hosts WHERE member = :member"

SET_PAUSES = f"""
WITH p AS ({{rows pauses: key text, since bigint, until bigint, reason text, at bigint}})
INSERT INTO ngn_pauses SELECT p.*, {TURN} FROM p WHERE true
ON CONFLICT (key) DO UPDATE SET since = excluded.since, until = excluded.until,
    reason = excluded.reason, changed_at = excluded.changed_at, turn = excluded.turn
WHERE ngn_pauses.changed_at <= excluded.changed_at OR ngn_pauses.changed_at > {_LATEST_VALID}"""

SET_ACKS = f"""WITH a AS ({{rows acks: key text, kind text, at bigint, reason text}})
INSERT INTO ngn_acks SELECT a.*, {TURN} FROM a WHERE true
ON CONFLICT (key, kind) DO UPDATE
SET at = excluded.at, reason = excluded.reason, turn = excluded.turn
WHERE ngn_acks.at < excluded.at OR ngn_acks.at > {_LATEST_VALID}"""


def _add_tasks(source: str) -> str:
    """Give each key in `source` a row of `ngn_tasks`, writing only those that differ."""
    return f"""INSERT INTO ngn_tasks (key, one_off_until)
    SELECT key, max(one_off_until) FROM {source} s WHERE (SELECT 1 FROM ngn_tasks t
        WHERE t.key = s.key AND coalesce(t.one_off_until, 0) = coalesce(s.one_off_until, 0)) IS NULL
    GROUP BY key
    ON CONFLICT (key) DO UPDATE SET one_off_until = excluded.one_off_until"""


# Ending

_ENDS = """WITH e AS MATERIALIZED ({rows ends: key text, at bigint, run_id bigint, status text,
    reason text, detail text, skip_reason text, attempt int, started_at bigint, ended_at bigint,
    exit_code int, signal int, report text, report_bytes int, drop_cause text})"""
_ITS_ROW = """f.key = e.key AND f.scheduled_for = e.at
    AND f.member = :member AND f.run_id = e.run_id AND f.reported = 0"""
# 0 if the run was given up as lost, and its failure has been counted already.
_UNCOUNTED = f"""(SELECT count(*) FROM ngn_fires f
    WHERE {_ITS_ROW} AND (f.status != 'failure' OR f.teller = ''))"""

RELEASE = [
    f"""{_ENDS} UPDATE ngn_tasks AS t SET
        failures = CASE e.status
            WHEN 'success' THEN 0 WHEN 'failure' THEN t.failures + {_UNCOUNTED} ELSE t.failures END,
        last_success_at = CASE e.status WHEN 'success' THEN e.ended_at ELSE t.last_success_at END,
        success_turn = CASE e.status
            WHEN 'success' THEN {TURN} WHEN 'failure' THEN 0 ELSE t.success_turn END,
        failed_at = CASE e.status WHEN 'failure' THEN e.ended_at ELSE t.failed_at END,
        ended_at = e.ended_at, member = :member, turn = {TURN}
    FROM e WHERE t.key = e.key AND (SELECT f.side_run FROM ngn_fires f WHERE {_ITS_ROW}) = 0""",
    f"""{_ENDS} UPDATE ngn_fires AS f SET
        status = e.status, reason = e.reason, detail = e.detail, skip_reason = e.skip_reason,
        attempt = e.attempt, started_at = e.started_at, ended_at = e.ended_at,
        exit_code = e.exit_code, signal = e.signal, kill = NULL, teller = NULL, reported = 1,
        turn = {TURN}, report = e.report, report_bytes = coalesce(e.report_bytes, 0),
        drop_cause = e.drop_cause, drop_turn = CASE WHEN e.drop_cause IS NOT NULL THEN {TURN} END
    FROM e WHERE {_ITS_ROW}""",
]


def _end_holds(never_started: str, detail: str, where: str) -> str:
    """End the holds `where`: as skipped if they cannot have started, or else as lost."""

    def either(skipped: str, lost: str) -> str:
        return f"CASE WHEN {never_started} THEN {skipped} ELSE {lost} END"

    # Its host may yet report that the skip was asked for.
    is_dropped = f"({never_started}) AND kill IS NULL AND side_run = 0"
    return f"""UPDATE ngn_fires SET ended_at = {{now}},
        drop_cause = CASE WHEN {is_dropped} THEN '{{{{}}}}' END,
        drop_turn = CASE WHEN {is_dropped} THEN {TURN} END,
        status = {either("'skipped'", "'failure'")},
        reason = {either("NULL", "'lost'")},
        detail = {either("detail", detail)},
        skip_reason = {either(f"coalesce(skip_reason, '{UNCLAIMED}')", "NULL")},
        started_at = {either("NULL", "started_at")},
        teller = {either("NULL", "''")},
        run_id = {either("NULL", "run_id")}
    WHERE {OPEN} AND {where}"""


# End this host's holds that are not in :held. That includes a claim whose answer never came, or
# that reached the database after the host had given up on it.
END_ABANDONED = _end_holds(
    "status = 'pending' OR process = :process",
    "'its host restarted, and knew nothing of it'",
    """member = :member AND (process = :process OR :resumed = 1)
    AND run_id NOT IN (SELECT CAST(value AS bigint) FROM {each}(:held) AS mine)""",
)

EXPIRE = _end_holds(
    "status = 'pending'",
    "'its host fell silent, and its timeout has passed'",
    f"hold_until < {{now}} AND (status = 'pending' OR {SILENT})",
)

WORKERS = f"""SELECT DISTINCT worker FROM ngn_fires
WHERE {OPEN} AND worker IS NOT NULL AND member != :member"""
END_DEAD_WORKERS = _end_holds(
    "status = 'pending'",
    "'the process that ran it has died'",
    "worker IN (SELECT value FROM {each}(:dead_workers) AS dead)",
)

# One fire of a task, or all of them if :fire is NULL.
_TO_KILL = "key = :key AND scheduled_for = coalesce(:fire, scheduled_for)"
KILL = [
    TAKE_TURN,
    f"UPDATE ngn_fires SET kill = :why WHERE {_TO_KILL} AND {OPEN}",
    _end_holds(
        "status = 'pending'",
        "'its host was silent; given up by ngn kill'",
        f"{_TO_KILL} AND {SILENT}",
    ),
]

# A lost run's host cannot report it. The first process to see it counts the failure, becomes its
# `teller` and sends the alert.
LOST = """SELECT f.key, f.scheduled_for AS at, f.host, f.run_id, f.detail, f.teller,
    f.request, t.failures
FROM ngn_fires f JOIN ngn_tasks t ON t.key = f.key
WHERE f.teller IS NOT NULL AND f.teller IN ('', :process) AND f.side_run = 0"""
TAKE_LOST = [
    f"""UPDATE ngn_tasks AS t
    SET failures = t.failures + lost.runs, success_turn = 0, member = '', turn = {TURN},
        failed_at = {{now}}
    FROM (SELECT key, count(*) AS runs FROM ngn_fires WHERE teller = '' AND side_run = 0
        GROUP BY key) lost
    WHERE lost.key = t.key""",
    "UPDATE ngn_fires SET teller = CASE side_run WHEN 0 THEN :process END WHERE teller = ''",
]
MARK_LOST_REPORTED = """WITH r AS ({rows reported: key text, at bigint})
UPDATE ngn_fires SET teller = NULL WHERE (key, scheduled_for) IN (SELECT key, at FROM r)"""

# Claiming. One exchange has at most one claim for a key, and one for a lock. A claim has:
#   inherited  1 if an earlier process of this member may have won it
#   max_ahead  how many open fires it may wait behind; NULL if it need not wait for them
#   replaces   1 to have earlier open fires killed
#   catches_up 1 if it waits behind late fires, whatever its `max_ahead`
#   locks      a JSON list of locks; and `waits`, 1 if it may wait for them
#   hold_ms    how long its hold lasts if its host falls silent
#   gap_ms     how long ago the task's last run must have ended
#   follows    1 if it uses up a round; and `needs`, a JSON list of the shared upstream tasks
#   round_turn the turn of the latest success in that round
#   side_run   1 if it changes no state, and only delays the task's own fires
#   request    what followers need to know of it
#   worker     the process inside which it runs, if it cannot outlive that
#   one_off_until  the last time of a one-off job

_CLAIMS = """WITH b AS MATERIALIZED ({rows claims: key text, at bigint, run_id bigint, trigger text,
    inherited int, catches_up int,
    max_ahead int, replaces int, locks text, waits int, hold_ms bigint,
    gap_ms bigint, follows int, needs text, round_turn bigint, side_run int, request text,
    worker text})"""
_CLAIM_KEYS = """WITH b AS MATERIALIZED ({rows claims: key text, at bigint, run_id bigint,
    replaces int, follows int, round_turn bigint, one_off_until bigint})"""
_MY_ROW = (
    "f.key = b.key AND f.scheduled_for = b.at AND f.process = :process AND f.run_id = b.run_id"
)
_OTHERS = f"FROM ngn_fires o WHERE o.key = b.key AND o.{OPEN} AND o.scheduled_for != b.at"
_AHEAD = f"{_OTHERS} AND (o.status = 'running' OR o.scheduled_for < b.at)"
_THIS_FIRE = "FROM ngn_fires f WHERE f.key = b.key AND f.scheduled_for = b.at"

# For each claim: the locks that it wants and another fire holds, or has waited longer for.
_LOCK_CONFLICTS = f"""
wanted AS MATERIALIZED (SELECT b.key, b.at, b.waits, l.value AS name FROM b, {{each}}(b.locks) l),
held AS MATERIALIZED (
    SELECT o.key, o.scheduled_for AS at, o.status, o.host, o.run_id, l.value AS name
    FROM ngn_fires o, {{each}}(o.locks) l WHERE o.{OPEN} AND EXISTS (SELECT 1 FROM wanted)
    UNION ALL SELECT o.key, o.scheduled_for, o.status, o.host, o.run_id, l.value
    FROM ngn_fires o, {{each}}(o.job_locks) l WHERE o.{OPEN} AND EXISTS (SELECT 1 FROM wanted)),
clash AS MATERIALIZED (
    SELECT w.key, replace('{lock_held("?")}', '?', w.name) AS why,
        'by ' || h.key || ', run ' || h.run_id || ' on ' || h.host AS holder,
        row_number() OVER (PARTITION BY w.key ORDER BY h.status DESC, w.name) AS nth
    FROM wanted w JOIN held h ON h.name = w.name AND (h.key, h.at) != (w.key, w.at)
    WHERE h.status = 'running' OR (w.waits = 1 AND (h.at, h.key) < (w.at, w.key)))"""

# Nobody has the fire, it is not pruned or inside a skipped range, and its gap and needs are met.
_IS_FREE = f"""
    (SELECT 1 {_THIS_FIRE} AND (f.run_id IS NOT NULL OR f.fires > 1)) IS NULL
    AND (b.at > t.pruned_until OR t.pruned_until > {_LATEST_VALID})
    AND coalesce((SELECT f.last_for FROM ngn_fires f WHERE f.key = b.key AND f.scheduled_for < b.at
        ORDER BY f.scheduled_for DESC LIMIT 1), 0) NOT BETWEEN b.at AND {{now}}
    AND (b.gap_ms IS NULL OR (SELECT count(*) {_OTHERS}) = 0
        AND coalesce(t.ended_at, 0) NOT BETWEEN b.at - b.gap_ms + 1 AND {_LATEST_VALID})
    AND (b.round_turn IS NULL OR b.round_turn > t.began_turn)
    AND (b.needs IS NULL OR NOT EXISTS (
        SELECT 1 FROM {{each}}(b.needs) n LEFT JOIN ngn_tasks u ON u.key = n.value
        WHERE coalesce(u.success_turn, 0) <= t.began_turn))"""

_FACTS = f"""
facts AS MATERIALIZED (
    SELECT b.*, clash.why AS lock_why, clash.holder AS lock_holder,
        (SELECT 1 {_THIS_FIRE} AND f.member = :member AND f.run_id = b.run_id
            AND (f.status = 'pending' OR f.status = 'running' AND b.inherited = 1)) AS mine,
        CASE WHEN {_IS_FREE} THEN 1 END AS free,
        (SELECT max(p.reason) FROM ngn_pauses p
            WHERE p.key IN (b.key, '{ALL_TASKS}') AND p.since IS NOT NULL
            AND (p.until IS NULL OR p.until > {{now}})
            AND NOT {_BY_HAND}) AS pause,
        (SELECT count(*) {_AHEAD} AND b.max_ahead IS NOT NULL) AS ahead,
        (SELECT count(*) {_AHEAD} AND b.max_ahead IS NOT NULL
            AND (b.catches_up IS NULL OR o.trigger != 'catch_up')
            AND (o.side_run = 0 AND o.trigger != 'backfill' OR b.side_run = 1 OR {_BY_HAND})
        ) AS overlapping
    FROM b JOIN ngn_tasks t ON t.key = b.key LEFT JOIN clash ON clash.key = b.key AND clash.nth = 1
    WHERE b.at <= {{now}} + {MAX_CLOCK_AHEAD_MS})"""

_DECIDED = f"""
decided AS MATERIALIZED (
    SELECT b.*,
        CASE WHEN pause IS NOT NULL THEN 'skipped'
            WHEN overlapping > max_ahead AND mine IS NULL THEN 'skipped'
            WHEN ahead > 0 THEN 'pending'
            WHEN lock_why IS NULL THEN 'running'
            WHEN waits = 1 THEN 'pending' ELSE 'skipped' END AS status,
        CASE WHEN pause IS NOT NULL THEN '{PAUSED}'
            WHEN ahead > 0 THEN '{STILL_RUNNING}' ELSE lock_why END AS why,
        CASE WHEN pause IS NOT NULL THEN nullif(pause, '')
            WHEN ahead > 0 THEN (SELECT min('run ' || o.run_id || ' on ' || o.host) {_AHEAD})
            ELSE lock_holder END AS detail
    FROM facts b WHERE mine = 1 OR free = 1)"""

_CLAIMED = """last_for, trigger, status, skip_reason, detail, host, member, process, run_id, locks,
    claimed_at, started_at, ended_at, hold_until, side_run, request, worker"""
_RECLAIMED = ", ".join(f"{name} = excluded.{name}" for name in _CLAIMED.replace(",", "").split())

CLAIM = [
    f"{_CLAIM_KEYS} {_add_tasks('b')}",
    f"""{_CLAIMS}, {_LOCK_CONFLICTS}, {_FACTS}, {_DECIDED}
    INSERT INTO ngn_fires (key, scheduled_for, {_CLAIMED})
    SELECT key, at, at, trigger, status, why, detail, :host, :member, :process, run_id, locks,
        {{now}},
        CASE status WHEN 'running' THEN {{now}} END,
        CASE status WHEN 'skipped' THEN {{now}} END,
        {{now}} + CASE status WHEN 'running' THEN hold_ms ELSE :silent_after_ms END,
        coalesce(side_run, 0), request, worker
    FROM decided WHERE true
    ON CONFLICT (key, scheduled_for) DO UPDATE
    SET {_RECLAIMED},
        drop_cause = NULL, drop_turn = CASE WHEN ngn_fires.drop_turn IS NOT NULL THEN {TURN} END,
        kill = CASE WHEN ngn_fires.run_id IS NOT NULL THEN ngn_fires.kill END
    WHERE ngn_fires.run_id IS NULL OR ngn_fires.member = :member""",
]

REPLACE = f"""{_CLAIM_KEYS} UPDATE ngn_fires AS o
SET kill = 'replaced by run ' || b.run_id || ' on ' || :host
FROM b WHERE b.replaces = 1 AND o.key = b.key AND o.{OPEN} AND o.scheduled_for < b.at
    AND o.side_run = 0 AND o.trigger != 'backfill'
    AND o.kill IS NULL AND (SELECT f.status FROM ngn_fires f WHERE {_MY_ROW}) = 'pending'"""

MARK_FOLLOWER_BEGAN = f"""{_CLAIM_KEYS} UPDATE ngn_tasks AS t
SET began_turn = coalesce(b.round_turn, {TURN})
FROM b WHERE b.follows = 1 AND t.key = b.key
    AND (SELECT 1 FROM ngn_fires f WHERE {_MY_ROW}) = 1"""

CLAIM_RESULTS = f"""{_CLAIM_KEYS} SELECT f.key, f.status, f.skip_reason, f.detail
FROM b CROSS JOIN ngn_fires f WHERE {_MY_ROW} AND f.reported = 0"""

# Before a retry: the hold starts afresh, and takes the locks that the task now has, if free.

_RENEWALS = f"""WITH b AS MATERIALIZED ({{rows renewals: key text, at bigint, run_id bigint,
    locks text, waits int, hold_ms bigint}}), {_LOCK_CONFLICTS}"""
_STILL_MINE = """f.key = b.key AND f.scheduled_for = b.at AND f.member = :member
    AND f.run_id = b.run_id AND f.status = 'running'"""

RENEW = f"""{_RENEWALS} UPDATE ngn_fires AS f SET hold_until = {{now}} + b.hold_ms,
    locks = CASE WHEN b.key IN (SELECT key FROM clash) THEN f.locks ELSE b.locks END
FROM b WHERE {_STILL_MINE}"""

RENEWED = f"""{_RENEWALS} SELECT f.key, f.locks, clash.why, clash.holder
FROM b JOIN ngn_fires f ON {_STILL_MINE} LEFT JOIN clash ON clash.key = b.key AND clash.nth = 1"""

# Fires that this host did not run

_RANGES = """WITH p AS MATERIALIZED ({rows ranges: nth int, key text, first bigint, last bigint,
    fires bigint, trigger text, skip_reason text, detail text, drop_cause text,
    one_off_until bigint})"""
# The rows that overlap a range: those that begin in it, and the one before if it reaches in.
_OVERLAPPING = """FROM ngn_fires f WHERE f.key = p.key AND f.last_for >= p.first
    AND f.scheduled_for <= p.last AND f.scheduled_for >= coalesce((
        SELECT max(g.scheduled_for) FROM ngn_fires g
        WHERE g.key = p.key AND g.scheduled_for <= p.first), p.first)"""
_PRUNED_UNTIL = "coalesce((SELECT pruned_until FROM ngn_tasks t WHERE t.key = p.key), 0)"

ADD_SKIPPED = [
    f"{_RANGES} {_add_tasks('p')}",
    f"""{_RANGES} INSERT INTO ngn_fires
        (key, scheduled_for, last_for, fires, trigger, status, skip_reason, detail, host, ended_at,
        member, drop_cause, drop_turn)
    SELECT key, first, last, fires, trigger, 'skipped', skip_reason, detail, :host, {{now}},
        :member, drop_cause, CASE WHEN drop_cause IS NOT NULL THEN {TURN} END FROM p
    WHERE last <= {{now}} + {MAX_CLOCK_AHEAD_MS} AND first > {_PRUNED_UNTIL}
        AND (SELECT 1 {_OVERLAPPING} LIMIT 1) IS NULL
    ON CONFLICT DO NOTHING""",
]

# A fire that this host claimed but never started has a row. Only the host knows why it gave up.
MARK_DROPPED = f"""{_RANGES} UPDATE ngn_fires AS f
SET drop_cause = p.drop_cause, drop_turn = {TURN}, skip_reason = p.skip_reason, detail = p.detail
FROM p WHERE f.key = p.key AND f.scheduled_for = p.first AND f.status = 'skipped'
    AND f.member = :member AND f.claimed_at IS NOT NULL AND f.reported = 0"""

# How much of a range has rows. A long one is counted a page at a time.
COVERAGE = f"""{_RANGES} SELECT nth, {_PRUNED_UNTIL} AS pruned_until,
    (SELECT min(f.scheduled_for) {_OVERLAPPING}) AS first,
    (SELECT max(last_for) FROM (SELECT f.last_for {_OVERLAPPING}
        ORDER BY f.scheduled_for LIMIT :page) page) AS last,
    (SELECT CAST(sum(fires) AS bigint) FROM (SELECT f.fires, f.trigger {_OVERLAPPING}
        ORDER BY f.scheduled_for LIMIT :page) page
        WHERE trigger IN ('schedule', 'catch_up')) AS fires
FROM p WHERE p.fires > 1"""

# What every exchange reads

CLOCK = "SELECT {now} AS now"
MEMBERS = f"SELECT member, host, labels FROM ngn_hosts WHERE {ALIVE} ORDER BY member"
KILLS = "SELECT run_id, kill FROM ngn_fires WHERE kill IS NOT NULL AND member = :member"
PAUSES = "SELECT key, since, until, reason, turn FROM ngn_pauses WHERE turn > :pause_turn"
TASK_STATES = """SELECT key, failures, last_success_at, turn FROM ngn_tasks
WHERE turn > :task_state_turn AND member != :member"""
