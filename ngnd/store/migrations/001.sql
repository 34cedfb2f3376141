-- Times are Unix milliseconds. Users query these tables: see ngn-history(5).

CREATE TABLE task_runs (
    id            INTEGER PRIMARY KEY,
    task          TEXT NOT NULL,
    status        TEXT NOT NULL,
    reason        TEXT,
    detail        TEXT,
    skip_reason   TEXT,
    fires         INTEGER NOT NULL DEFAULT 1,
    scheduled_for INTEGER NOT NULL,
    due_at        INTEGER,
    started_at    INTEGER,
    ended_at      INTEGER,
    attempt       INTEGER NOT NULL DEFAULT 1,
    retry_of      INTEGER,
    retried       INTEGER NOT NULL DEFAULT 0,
    trigger       TEXT NOT NULL DEFAULT 'schedule',
    exit_code     INTEGER,
    signal        INTEGER,
    result        TEXT,
    unit          TEXT,
    executor      TEXT,
    host          TEXT,
    cpu_ms        INTEGER,
    memory_peak   INTEGER,
    version_id    INTEGER
);
CREATE INDEX runs_by_task ON task_runs (task, id);
CREATE INDEX runs_by_time ON task_runs (scheduled_for);
CREATE INDEX runs_by_status ON task_runs (status, id);
CREATE INDEX runs_by_outcome ON task_runs (task, status) WHERE status NOT IN ('pending', 'running');
CREATE INDEX runs_by_fire ON task_runs (retry_of) WHERE retry_of IS NOT NULL;

CREATE TABLE logs (
    id          INTEGER PRIMARY KEY,
    task_run_id INTEGER NOT NULL,
    seq         INTEGER NOT NULL,  -- its place in the run, so that a replay adds nothing twice
    status      TEXT NOT NULL,
    stream      TEXT NOT NULL,  -- stdout, stderr, log (ctx.log) or ngn (our own remarks)
    value       TEXT NOT NULL,  -- a line, or several of a fast talker's
    created_at  INTEGER NOT NULL,
    UNIQUE (task_run_id, seq)
);

CREATE TABLE timings (
    id          INTEGER PRIMARY KEY,
    task_run_id INTEGER NOT NULL,
    seq         INTEGER NOT NULL,
    label       TEXT NOT NULL,
    started_at  INTEGER NOT NULL,
    duration_ms REAL NOT NULL,
    UNIQUE (task_run_id, seq)
);

CREATE TABLE tasks (
    key              TEXT PRIMARY KEY,
    defined          INTEGER NOT NULL DEFAULT 0,  -- 0 once its definition is gone
    enabled          INTEGER NOT NULL DEFAULT 1,
    description      TEXT NOT NULL DEFAULT '',
    schedule         TEXT NOT NULL DEFAULT '',  -- an expression, `every 5m` or `after a, b`
    timezone         TEXT NOT NULL DEFAULT 'UTC',
    source           TEXT,
    file             TEXT,
    line             INTEGER,
    version_id       INTEGER,
    created_at       INTEGER,
    next_at          INTEGER,
    failures_in_row  INTEGER NOT NULL DEFAULT 0,
    last_success_at  INTEGER,
    -- From here on, kept by the triggers below, so they outlast retention.
    last_run_id      INTEGER,  -- the latest run that succeeded or failed
    last_status      TEXT,
    last_ended_at    INTEGER,
    last_duration_ms INTEGER,
    successes        INTEGER NOT NULL DEFAULT 0,
    failures         INTEGER NOT NULL DEFAULT 0,
    skips            INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

CREATE TABLE task_versions (
    id         INTEGER PRIMARY KEY,
    task       TEXT NOT NULL,
    digest     TEXT NOT NULL,
    definition TEXT NOT NULL,  -- JSON: {field: [value, where it was set]}
    code       TEXT,
    created_at INTEGER NOT NULL,
    UNIQUE (task, digest)
);

CREATE TABLE kvs (
    task       TEXT NOT NULL,
    key        TEXT NOT NULL,
    value      TEXT NOT NULL,
    updated_at INTEGER NOT NULL,
    PRIMARY KEY (task, key)
);

CREATE TABLE locks (
    name        TEXT PRIMARY KEY,
    task        TEXT NOT NULL,
    task_run_id INTEGER NOT NULL,
    acquired_at INTEGER NOT NULL
);

CREATE TABLE pauses (
    task   TEXT PRIMARY KEY,  -- * for all
    since  INTEGER NOT NULL,
    until  INTEGER,
    reason TEXT NOT NULL
);

-- What is rejected now. The key of a failing source is @schedule.
CREATE TABLE problems (
    file    TEXT NOT NULL,
    line    INTEGER,
    field   TEXT,
    message TEXT NOT NULL,
    key     TEXT
);

-- One row while a scheduler is up, or after it has crashed.
CREATE TABLE daemon (
    pid        INTEGER NOT NULL,
    identity   TEXT NOT NULL,  -- tells that process from a later one with its pid
    started_at INTEGER NOT NULL,
    host       TEXT NOT NULL,
    executor   TEXT NOT NULL,
    version    TEXT NOT NULL
);

CREATE VIEW _tally (id, task, status, started_at, ended_at, fires) AS SELECT 0, '', '', 0, 0, 0 WHERE 0;

CREATE TRIGGER _tally INSTEAD OF INSERT ON _tally BEGIN
    UPDATE tasks SET skips = skips + new.fires WHERE key = new.task AND new.status = 'skipped';
    UPDATE tasks SET
        successes = successes + (new.status = 'success'),
        failures = failures + (new.status = 'failure'),
        last_run_id = new.id,
        last_status = new.status,
        last_ended_at = new.ended_at,
        last_duration_ms = new.ended_at - new.started_at
    WHERE key = new.task AND new.status != 'skipped';
END;

CREATE TRIGGER _run_added AFTER INSERT ON task_runs
WHEN new.status NOT IN ('pending', 'running') BEGIN
    INSERT INTO _tally VALUES (new.id, new.task, new.status, new.started_at, new.ended_at, new.fires);
END;

CREATE TRIGGER _run_ended AFTER UPDATE OF status, fires ON task_runs
WHEN new.status NOT IN ('pending', 'running') AND (old.status != new.status OR old.fires != new.fires)
BEGIN
    INSERT INTO _tally VALUES (
        new.id, new.task, new.status, new.started_at, new.ended_at,
        new.fires - (old.status = 'skipped') * old.fires
    );
END;
