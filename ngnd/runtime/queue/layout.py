"""The queue's tables. Add a version to change them; never edit one that has been released.

A job is *runnable* when it is ready and has no `wake_at`. A delay, a backoff and a lease each set
`wake_at`, and a claim first wakes what is due, so no search ever passes over jobs that must wait.

`_ngn_groups` is the line that groups stand in. It has a row for each group with a runnable job,
whose `priority` is at least that of its best one: triggers raise it, and claims correct it. `turn`
is its place, and a group that has been served goes to the back. Jobs with no group stand as ''.
Triggers do the keeping, so that an add is one statement and users' own SQL stays safe.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ngnd.runtime.database import Database

_LINE_UP = """
    INSERT INTO _ngn_groups (queue, name, priority) VALUES (new.queue, new.group_key, new.priority)
    ON CONFLICT (queue, name) DO UPDATE SET priority = new.priority WHERE priority < new.priority;
"""
_COUNT_IN = """
    INSERT INTO _ngn_counts VALUES (new.queue, new.status, 1)
    ON CONFLICT (queue, status) DO UPDATE SET jobs = jobs + 1;
"""
_COUNT_OUT = """
    UPDATE _ngn_counts SET jobs = jobs - 1 WHERE queue = old.queue AND status = old.status;
"""

VERSIONS = {
    "1": f"""
CREATE TABLE _ngn_jobs (
    id           INTEGER PRIMARY KEY,
    queue        TEXT NOT NULL,
    key          TEXT,
    group_key    TEXT NOT NULL DEFAULT '',
    payload      TEXT NOT NULL DEFAULT 'null',
    priority     INTEGER NOT NULL DEFAULT 0,
    status       TEXT NOT NULL DEFAULT 'ready',
    attempts     INTEGER NOT NULL DEFAULT 0,
    max_attempts INTEGER NOT NULL DEFAULT 3,
    wake_at      INTEGER,
    lease        INTEGER,
    last_error   TEXT,
    created_at   INTEGER NOT NULL,
    updated_at   INTEGER NOT NULL
);
CREATE UNIQUE INDEX _ngn_jobs_by_key ON _ngn_jobs (queue, key) WHERE key IS NOT NULL;
CREATE INDEX _ngn_jobs_by_status ON _ngn_jobs (queue, status);
CREATE INDEX _ngn_jobs_ready ON _ngn_jobs (queue, group_key, wake_at, priority DESC)
    WHERE status = 'ready';
CREATE INDEX _ngn_jobs_held ON _ngn_jobs (queue, group_key)
    WHERE status = 'leased' AND group_key != '';
CREATE INDEX _ngn_jobs_asleep ON _ngn_jobs (queue, wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE _ngn_groups (
    turn     INTEGER PRIMARY KEY,
    queue    TEXT NOT NULL,
    name     TEXT NOT NULL,
    priority INTEGER NOT NULL,
    wake_at  INTEGER
);
CREATE UNIQUE INDEX _ngn_groups_by_name ON _ngn_groups (queue, name);
CREATE INDEX _ngn_groups_in_line ON _ngn_groups (queue, wake_at, priority DESC);

CREATE TABLE _ngn_counts (
    queue  TEXT NOT NULL,
    status TEXT NOT NULL,
    jobs   INTEGER NOT NULL,
    PRIMARY KEY (queue, status)
) WITHOUT ROWID;

CREATE TRIGGER _ngn_job_added AFTER INSERT ON _ngn_jobs BEGIN {_COUNT_IN} END;
CREATE TRIGGER _ngn_job_moved AFTER UPDATE OF queue, status ON _ngn_jobs
BEGIN {_COUNT_OUT} {_COUNT_IN} END;
CREATE TRIGGER _ngn_job_deleted AFTER DELETE ON _ngn_jobs BEGIN {_COUNT_OUT} END;

CREATE TRIGGER _ngn_runnable_added AFTER INSERT ON _ngn_jobs
WHEN new.status = 'ready' AND new.wake_at IS NULL BEGIN {_LINE_UP} END;
CREATE TRIGGER _ngn_runnable_again
AFTER UPDATE OF queue, group_key, priority, status, wake_at ON _ngn_jobs
WHEN new.status = 'ready' AND new.wake_at IS NULL BEGIN {_LINE_UP} END;

CREATE TRIGGER _ngn_job_parked AFTER UPDATE OF status ON _ngn_jobs WHEN new.status = 'parked' BEGIN
    DELETE FROM _ngn_groups WHERE queue = new.queue AND name = new.group_key AND wake_at IS NULL
    AND NOT EXISTS (
        SELECT 1 FROM _ngn_jobs WHERE queue = new.queue AND group_key = new.group_key
        AND status = 'ready' AND wake_at IS NULL
    );
END;
""",
}


def prepare(database: Database) -> None:
    if database._migrate(VERSIONS, "_ngn_queue_layout"):
        raise RuntimeError(
            f"the queues in {database.path} were laid out by a later release; upgrade ngnd"
        )
