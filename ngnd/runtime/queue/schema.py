"""The queue's tables. Add a version to change them; never edit one that has been released.

A job is *runnable* when it is ready and has no `wake_at`. A delay, a backoff and a lease each set
`wake_at`, and a claim first wakes what is due, so no search ever passes over jobs that must wait.

`_ngn_groups` gives each group a number, and jobs with no group one for ''. Claims use only the
number, so groups that were added together share index pages; by name they would be scattered.
A job that has ended may keep a number that is out of date.

`_ngn_line` has a row for each group with a runnable job, whose `priority` is at least that of its
best one: triggers raise it, and claims correct it. `turn` is its place, and a group that has been
served goes to the back.

`_ngn_queues` counts jobs by status. A job is `fresh` until it first stops being ready, and no fresh
job lies before `first_fresh`. To find the oldest, only those that came back need an index.

A commit pays for each page that it changes, so a new job is only appended, with no `group_id`. The
jobs past `_ngn_filed.through` are later *filed* together: given a group number, put in the line
and counted. That happens after every so many adds, and before anything chooses among the jobs.

Triggers maintain all of this, so that an add is one statement and users' own SQL stays safe.
"""

from __future__ import annotations

from ngnd.runtime.queue.job import each_status

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ngnd.runtime.database import Database

ENDED = "status != 'ready' AND status != 'leased'"  # a query must say this to use the index

_FILE_EVERY_JOBS = 128
_LARGE_PAYLOAD_BYTES = 4096  # filed at once: filing rewrites the row, which costs more later
FILE_NEW_JOBS = """
    UPDATE _ngn_filed SET through = (SELECT max(id) FROM _ngn_jobs)
    WHERE through < (SELECT max(id) FROM _ngn_jobs);
"""

_ITS_GROUP = "_ngn_groups WHERE id = new.group_id AND queue = new.queue AND name = new.group_key"
_RAISE_PRIORITY = """
    ON CONFLICT (group_id) DO UPDATE SET priority = excluded.priority
    WHERE priority < excluded.priority
"""


def _assign_group_ids(condition: str) -> str:
    return f"""
    INSERT INTO _ngn_groups (queue, name)
    SELECT DISTINCT queue, group_key FROM _ngn_jobs WHERE {condition} ON CONFLICT DO NOTHING;
    UPDATE _ngn_jobs SET group_id = (
        SELECT id FROM _ngn_groups WHERE queue = _ngn_jobs.queue AND name = group_key
    ) WHERE {condition};
    """


_LEAVE_LINE = """
    DELETE FROM _ngn_line WHERE group_id = old.group_id AND wake_at IS NULL AND NOT EXISTS (
        SELECT 1 FROM _ngn_jobs WHERE group_id = old.group_id AND status = 'ready'
        AND wake_at IS NULL
    );
"""


def _count_in(condition: str) -> str:
    return f"""
    INSERT INTO _ngn_queues
    SELECT queue, min(id), {each_status("sum(status = '@')")} FROM _ngn_jobs NOT INDEXED
    WHERE {condition} GROUP BY queue
    ON CONFLICT (name) DO UPDATE SET {each_status("@ = @ + excluded.@")},
    first_fresh = min(coalesce(first_fresh, excluded.first_fresh), excluded.first_fresh);
    """


_COUNT_OUT = f"""
    UPDATE _ngn_queues SET {each_status("@ = @ - (old.status = '@')")} WHERE name = old.queue;
"""
_RECOUNT = f"""
    UPDATE _ngn_queues SET {each_status("@ = @ + (new.status = '@') - (old.status = '@')")},
    first_fresh = CASE WHEN new.fresh AND new.status = 'ready'
        THEN min(coalesce(first_fresh, new.id), new.id) ELSE first_fresh END
    WHERE name = new.queue;
"""
_UNFILED = "id > old.through AND group_id IS NULL"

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
CREATE INDEX _ngn_jobs_ready ON _ngn_jobs (group_id, wake_at, priority DESC)
    WHERE status = 'ready' AND group_id IS NOT NULL;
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
    {each_status("@ INTEGER NOT NULL")}
) WITHOUT ROWID;

CREATE TABLE _ngn_filed (through INTEGER NOT NULL);
INSERT INTO _ngn_filed VALUES (0);

CREATE TRIGGER _ngn_job_added AFTER INSERT ON _ngn_jobs
WHEN new.id - (SELECT through FROM _ngn_filed) NOT BETWEEN 1 AND {_FILE_EVERY_JOBS - 1}
    OR new.group_id IS NOT NULL OR length(new.payload) > {_LARGE_PAYLOAD_BYTES}
BEGIN
    UPDATE _ngn_jobs SET group_id = NULL WHERE id = new.id AND group_id IS NOT NULL; -- a copy
    UPDATE _ngn_filed SET through = new.id - 1 WHERE through >= new.id; -- a deleted job's id
    {FILE_NEW_JOBS}
END;
CREATE TRIGGER _ngn_filing AFTER UPDATE ON _ngn_filed WHEN new.through > old.through BEGIN
    {_count_in(_UNFILED)} {_assign_group_ids(_UNFILED)}
    INSERT INTO _ngn_line (group_id, queue, name, priority)
    SELECT group_id, queue, group_key, max(priority) FROM _ngn_jobs NOT INDEXED
    WHERE id > old.through AND status = 'ready' AND wake_at IS NULL
    GROUP BY group_id ORDER BY min(id) {_RAISE_PRIORITY};
END;

CREATE TRIGGER _ngn_job_changed AFTER UPDATE OF status ON _ngn_jobs
WHEN old.group_id IS NOT NULL AND new.queue = old.queue BEGIN {_RECOUNT} END;
CREATE TRIGGER _ngn_job_moved AFTER UPDATE OF queue ON _ngn_jobs
WHEN old.group_id IS NOT NULL AND new.queue != old.queue
BEGIN {_COUNT_OUT} {_count_in("id = new.id")} END;

CREATE TRIGGER _ngn_job_regrouped AFTER UPDATE OF queue, group_key, status ON _ngn_jobs
WHEN new.status = 'ready' AND old.group_id IS NOT NULL AND NOT EXISTS (SELECT 1 FROM {_ITS_GROUP})
BEGIN {_assign_group_ids("id = new.id")} END;
CREATE TRIGGER _ngn_job_runnable AFTER UPDATE OF group_id, priority, status, wake_at ON _ngn_jobs
WHEN new.status = 'ready' AND old.group_id IS NOT NULL AND new.wake_at IS NULL BEGIN
    INSERT INTO _ngn_line (group_id, queue, name, priority)
    SELECT id, queue, name, new.priority FROM {_ITS_GROUP} {_RAISE_PRIORITY};
END;

CREATE TRIGGER _ngn_job_parked AFTER UPDATE OF status ON _ngn_jobs
WHEN new.status = 'parked' BEGIN {_LEAVE_LINE} END;
CREATE TRIGGER _ngn_job_deleted AFTER DELETE ON _ngn_jobs WHEN old.group_id IS NOT NULL BEGIN
    {_COUNT_OUT} {_LEAVE_LINE}
    DELETE FROM _ngn_groups WHERE id = old.group_id AND name != '' AND NOT EXISTS (
        SELECT 1 FROM _ngn_line WHERE group_id = old.group_id UNION ALL
        SELECT 1 FROM _ngn_jobs WHERE group_id = old.group_id AND status = 'ready' UNION ALL
        SELECT 1 FROM _ngn_jobs WHERE group_id = old.group_id AND status = 'leased'
        AND group_key != ''
    );
END;
""",
}

# Changes that release 0.1 can ignore. They are listed in a table that it does not read, so that
# its jobs, which outlive an upgrade, do not refuse the queue.
_ADDITIONS = {
    "1": """
-- 1 if the job was added without `max_attempts`, so that the working side's applies.
ALTER TABLE _ngn_jobs ADD COLUMN takes_default INTEGER NOT NULL DEFAULT 0;

CREATE TABLE _ngn_holders (  -- see holders.py
    queue    TEXT NOT NULL,
    number   INTEGER NOT NULL,
    lease_ms INTEGER NOT NULL,
    PRIMARY KEY (queue, number, lease_ms)
) WITHOUT ROWID;
""",
}


def prepare(database: Database) -> None:
    """Create the tables, or migrate them."""
    if database._migrate(VERSIONS, "_ngn_queue_layout"):
        raise RuntimeError(
            f"the queues in {database.path} were laid out by a later release; upgrade ngnd"
        )
    database._migrate(_ADDITIONS, "_ngn_queue_additions")
