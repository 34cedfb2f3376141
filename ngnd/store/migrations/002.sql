-- Only changes whose cost does not grow with the number of runs: no index on task_runs or logs.

ALTER TABLE tasks ADD COLUMN faults TEXT;  -- JSON; see core/faults.py
ALTER TABLE tasks ADD COLUMN fault_at INTEGER;  -- when the first of them takes effect
ALTER TABLE tasks ADD COLUMN grace_ms INTEGER;  -- null if a late fire runs however late it is

-- Only a run with `steps` or `finally` has rows here.
CREATE TABLE steps (
    task_run_id INTEGER NOT NULL,
    position    INTEGER NOT NULL,  -- from 1
    name        TEXT NOT NULL,
    status      TEXT NOT NULL,
    reason      TEXT,
    detail      TEXT,
    started_at  INTEGER,
    ended_at    INTEGER,
    cpu_ms      INTEGER,
    exit_code   INTEGER,
    signal      INTEGER,
    output_name TEXT,
    output      TEXT,  -- a blob if it is not UTF-8
    PRIMARY KEY (task_run_id, position)
) WITHOUT ROWID;

ALTER TABLE logs ADD COLUMN step TEXT;

-- What the ledger holds for the task, as JSON. A lost ledger is rebuilt from it.
ALTER TABLE tasks ADD COLUMN _state TEXT;

-- The time that a run is for, its parameters, and its place in a chain.
ALTER TABLE task_runs ADD COLUMN for_time INTEGER;  -- NULL in older rows, where it is scheduled_for
ALTER TABLE task_runs ADD COLUMN params TEXT;  -- a JSON object
ALTER TABLE task_runs ADD COLUMN side_run INTEGER NOT NULL DEFAULT 0;
ALTER TABLE task_runs ADD COLUMN upstream_runs TEXT;  -- a JSON list of ids

-- `upstream_runs` the other way round, to find the runs that came after one.
CREATE TABLE run_followers (
    upstream_run_id INTEGER NOT NULL,
    task_run_id     INTEGER NOT NULL,
    PRIMARY KEY (upstream_run_id, task_run_id)
) WITHOUT ROWID;

-- A side run is not a task's latest, and does not count toward its totals.
DROP TRIGGER _run_added;
CREATE TRIGGER _run_added AFTER INSERT ON task_runs
WHEN new.status NOT IN ('pending', 'running') AND NOT new.side_run BEGIN
    INSERT INTO _tally VALUES (new.id, new.task, new.status, new.started_at, new.ended_at, new.fires);
END;

DROP TRIGGER _run_ended;
CREATE TRIGGER _run_ended AFTER UPDATE OF status, fires ON task_runs
WHEN new.status NOT IN ('pending', 'running') AND NOT new.side_run
    AND (old.status != new.status OR old.fires != new.fires)
BEGIN
    INSERT INTO _tally VALUES (
        new.id, new.task, new.status, new.started_at, new.ended_at,
        new.fires - (old.status = 'skipped') * old.fires
    );
END;

ALTER TABLE tasks ADD COLUMN schedule_words TEXT;  -- so that a reader need load no trigger
ALTER TABLE tasks ADD COLUMN blackout TEXT;  -- JSON; see core/blackout.py
ALTER TABLE task_runs ADD COLUMN file TEXT;  -- the one that a `watch` found

ALTER TABLE logs ADD COLUMN styled TEXT;  -- `value` with its colour codes, if it had any
ALTER TABLE logs ADD COLUMN continued INTEGER;  -- NULL in older rows, whose `value` is as printed
ALTER TABLE logs ADD COLUMN provisional INTEGER NOT NULL DEFAULT 0;
ALTER TABLE logs ADD COLUMN left_out INTEGER;

-- An edit that goes back to an earlier definition is a version too, so a digest is not unique.
ALTER TABLE task_versions RENAME TO _old_versions;
CREATE TABLE task_versions (
    id             INTEGER PRIMARY KEY,
    task           TEXT NOT NULL,
    digest         TEXT NOT NULL,
    definition     TEXT NOT NULL,  -- JSON: {field: [value, where it was set]}
    code           TEXT,
    created_at     INTEGER NOT NULL,
    previous_id    INTEGER,
    hidden_changes TEXT,
    user           TEXT,  -- the account that its runs have, whether or not `definition` names it
    _hidden        TEXT  -- JSON: keyed digests of the hidden values; see store/versions.py
);
INSERT INTO task_versions (id, task, digest, definition, code, created_at)
SELECT * FROM _old_versions;
DROP TABLE _old_versions;
CREATE INDEX versions_by_digest ON task_versions (task, digest);

-- Who did what, and when.
CREATE TABLE events (
    id          INTEGER PRIMARY KEY,
    at          INTEGER NOT NULL,
    task        TEXT,  -- * for all
    action      TEXT NOT NULL,
    detail      TEXT NOT NULL,
    account     TEXT,
    login       TEXT,
    via         TEXT,
    task_run_id INTEGER,
    version_id  INTEGER
);
CREATE INDEX events_by_time ON events (at);
CREATE INDEX events_by_task ON events (task, at);

-- The definitions and the mistakes that `events` has told of, and that are still there.
CREATE TABLE _recorded_versions (task TEXT PRIMARY KEY, version_id INTEGER) WITHOUT ROWID;
INSERT INTO _recorded_versions SELECT key, version_id FROM tasks WHERE defined;
CREATE TABLE _recorded_rejections (mistake TEXT PRIMARY KEY) WITHOUT ROWID;

ALTER TABLE tasks ADD COLUMN each_host INTEGER;  -- 1 if a coordinator has no part in its runs

-- Which delegates may see a task, and from which run and version on.
CREATE TABLE _grants (
    task                TEXT PRIMARY KEY,
    viewers             TEXT NOT NULL DEFAULT '',  -- principals, each between spaces
    last_hidden_run     INTEGER NOT NULL DEFAULT 0,
    last_hidden_version INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- The tasks that are, or last were, one-off jobs. Retention keeps nothing of those that are gone.
CREATE TABLE _one_offs (task TEXT PRIMARY KEY) WITHOUT ROWID;

-- So that a reader need not scan every task to count them, or to find the few that it must judge.
-- SQLite uses a partial index only for a query that repeats its condition.
CREATE INDEX tasks_by_next_fire ON tasks (defined, enabled, next_at);
CREATE INDEX tasks_with_faults ON tasks (key) WHERE failures_in_row > 0 OR fault_at IS NOT NULL;
CREATE INDEX tasks_with_queues ON tasks (key) WHERE instr(_state, '"queues"');
