"""The queue's tables. Add a version to change them; never edit one that has been released.

A job is *runnable* when it is ready and has no `wake_at`. A delay, a backoff and a lease each set
`wake_at`, and a claim first wakes what is due, so no search ever passes over jobs that must wait.

`_ngn_groups` gives each group a number, and jobs with no group one for ''. Claims go by number
alone: groups that came together then lie together, where their names would lie on a page each.
A job that has ended may keep a number that is out of date.

`_ngn_line` has a row for each group with a runnable job, whose `priority` is at least that of its
best one: triggers raise it, and claims correct it. `turn` is its place, and a group that has been
served goes to the back.

`_ngn_queues` counts jobs by status. An add costs a page for each index that it enters, so none
lists the ready jobs by age. A job is `fresh` until it first stops being ready, no fresh job lies
before `first_fresh`, and only those that have come back have an index.

Triggers do the keeping, so that an add is one statement and users' own SQL stays safe.
"""

from __future__ import annotations

from ngnd.runtime.queue.job import STATUSES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ngnd.runtime.database import Database

ENDED = "status != 'ready' AND status != 'leased'"  # a query must say this to use the index

_ITS_GROUP = "_ngn_groups WHERE id = new.group_id AND queue = new.queue AND name = new.group_key"
_NUMBER = """
    INSERT INTO _ngn_groups (queue, name) VALUES (new.queue, new.group_key) ON CONFLICT DO NOTHING;
    UPDATE _ngn_jobs SET group_id = (
        SELECT id FROM _ngn_groups WHERE queue = new.queue AND name = new.group_key
    ) WHERE id = new.id;
"""
_LINE_UP = f"""
    INSERT INTO _ngn_line (group_id, queue, name, priority)
    SELECT id, queue, name, new.priority FROM {_ITS_GROUP}
    ON CONFLICT (group_id) DO UPDATE SET priority = new.priority WHERE priority < new.priority;
"""
_LEAVE_LINE = """
    DELETE FROM _ngn_line WHERE group_id = old.group_id AND wake_at IS NULL AND NOT EXISTS (
        SELECT 1 FROM _ngn_jobs WHERE group_id = old.group_id AND status = 'ready'
        AND wake_at IS NULL
    );
"""


def _each_status(sql: str) -> str:
    return ", ".join(sql.replace("@", status) for status in STATUSES)


_FIRST_FRESH = """first_fresh = CASE WHEN new.fresh AND new.status = 'ready'
    THEN min(coalesce(first_fresh, new.id), new.id) ELSE first_fresh END"""
_COUNT_IN = f"""
    INSERT INTO _ngn_queues VALUES (new.queue, new.id, {_each_status("new.status = '@'")})
    ON CONFLICT (name) DO UPDATE SET {_each_status("@ = @ + excluded.@")}, {_FIRST_FRESH};
"""
_COUNT_OUT = f"""
    UPDATE _ngn_queues SET {_each_status("@ = @ - (old.status = '@')")} WHERE name = old.queue;
"""
_RECOUNT = f"""
    UPDATE _ngn_queues SET {_each_status("@ = @ + (new.status = '@') - (old.status = '@')")},
    {_FIRST_FRESH} WHERE name = new.queue;
"""

VERSIONS = {
    "1": f"""
CREATE TABLE _ngn_jobs (
    id           INTEGER PRIMARY KEY,
    queue        TEXT NOT NULL,
    key          TEXT,
    group_key    TEXT NOT NULL DEFAULT '',
    priority     INTEGER NOT NULL DEFAULT 0,
    status       TEXT NOT NULL DEFAULT 'ready',
    attempts     INTEGER NOT NULL DEFAULT 0,
    max_attempts INTEGER NOT NULL DEFAULT 3,
    wake_at      INTEGER,
    lease        INTEGER,
    group_id     INTEGER,
    fresh        INTEGER NOT NULL DEFAULT 1,
    created_at   INTEGER NOT NULL,
    updated_at   INTEGER NOT NULL,
    last_error   TEXT,
    payload      TEXT NOT NULL DEFAULT 'null'
);
CREATE UNIQUE INDEX _ngn_jobs_by_key ON _ngn_jobs (queue, key) WHERE key IS NOT NULL;
CREATE INDEX _ngn_jobs_ended ON _ngn_jobs (queue, status, updated_at) WHERE {ENDED};
CREATE INDEX _ngn_jobs_back ON _ngn_jobs (queue) WHERE status = 'ready' AND NOT fresh;
CREATE INDEX _ngn_jobs_ready ON _ngn_jobs (group_id, wake_at, priority DESC) WHERE status = 'ready';
CREATE INDEX _ngn_jobs_held ON _ngn_jobs (group_id) WHERE status = 'leased' AND group_key != '';
CREATE INDEX _ngn_jobs_asleep ON _ngn_jobs (queue, wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE _ngn_groups (
    id    INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    name  TEXT NOT NULL,
    UNIQUE (queue, name)
);

CREATE TABLE _ngn_line (
    turn     INTEGER PRIMARY KEY,
    group_id INTEGER NOT NULL UNIQUE,
    queue    TEXT NOT NULL,
    name     TEXT NOT NULL,
    priority INTEGER NOT NULL,
    wake_at  INTEGER
);
CREATE INDEX _ngn_line_in_order ON _ngn_line (queue, wake_at, priority DESC);

CREATE TABLE _ngn_queues (
    name        TEXT PRIMARY KEY,
    first_fresh INTEGER,
    {_each_status("@ INTEGER NOT NULL")}
) WITHOUT ROWID;

CREATE TRIGGER _ngn_count_added AFTER INSERT ON _ngn_jobs BEGIN {_COUNT_IN} END;
CREATE TRIGGER _ngn_count_changed AFTER UPDATE OF status ON _ngn_jobs
WHEN new.queue = old.queue BEGIN {_RECOUNT} END;
CREATE TRIGGER _ngn_count_moved AFTER UPDATE OF queue ON _ngn_jobs
WHEN new.queue != old.queue BEGIN {_COUNT_OUT} {_COUNT_IN} END;

CREATE TRIGGER _ngn_number_added AFTER INSERT ON _ngn_jobs
WHEN NOT EXISTS (SELECT 1 FROM {_ITS_GROUP}) BEGIN {_NUMBER} END;
CREATE TRIGGER _ngn_number_again AFTER UPDATE OF queue, group_key, status ON _ngn_jobs
WHEN new.status = 'ready' AND NOT EXISTS (SELECT 1 FROM {_ITS_GROUP}) BEGIN {_NUMBER} END;

CREATE TRIGGER _ngn_runnable_added AFTER INSERT ON _ngn_jobs
WHEN new.status = 'ready' AND new.wake_at IS NULL BEGIN {_LINE_UP} END;
CREATE TRIGGER _ngn_runnable_again AFTER UPDATE OF group_id, priority, status, wake_at ON _ngn_jobs
WHEN new.status = 'ready' AND new.wake_at IS NULL BEGIN {_LINE_UP} END;

CREATE TRIGGER _ngn_job_parked AFTER UPDATE OF status ON _ngn_jobs
WHEN new.status = 'parked' BEGIN {_LEAVE_LINE} END;
CREATE TRIGGER _ngn_job_deleted AFTER DELETE ON _ngn_jobs BEGIN {_COUNT_OUT} {_LEAVE_LINE}
    DELETE FROM _ngn_groups WHERE id = old.group_id AND name != '' AND NOT EXISTS (
        SELECT 1 FROM _ngn_line WHERE group_id = old.group_id UNION ALL
        SELECT 1 FROM _ngn_jobs WHERE group_id = old.group_id AND status = 'ready' UNION ALL
        SELECT 1 FROM _ngn_jobs WHERE group_id = old.group_id AND status = 'leased'
        AND group_key != ''
    );
END;
""",
}


def prepare(database: Database) -> None:
    if database._migrate(VERSIONS, "_ngn_queue_layout"):
        raise RuntimeError(
            f"the queues in {database.path} were laid out by a later release; upgrade ngnd"
        )
