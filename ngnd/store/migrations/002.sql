-- Only changes whose cost does not grow with the number of runs: no index on task_runs or logs.

ALTER TABLE tasks ADD COLUMN faults TEXT;  -- JSON; see core/faults.py
ALTER TABLE tasks ADD COLUMN fault_at INTEGER;  -- when the first of them takes effect
ALTER TABLE tasks ADD COLUMN grace_ms INTEGER;  -- null if a late fire runs however late it is
