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
