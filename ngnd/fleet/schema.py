"""The shared tables. Users query `ngn_fires`: see ngn-fleet(7). Times are Unix milliseconds."""

from __future__ import annotations

from ngnd.fleet.connections import CoordinatorError, DatabaseConnection

# SQLite uses a partial index only for a query that repeats its condition word for word.
OPEN = "status IN ('pending', 'running')"
UNSUCCESSFUL = "status IN ('failure', 'skipped')"

# Each step is released, and never changes.
STEPS = [
    [
        # Each writer takes its turn by updating this one row, so that no two decide at once.
        "CREATE TABLE ngn_fleet (turn BIGINT NOT NULL)",
        "INSERT INTO ngn_fleet VALUES (0)",
        """CREATE TABLE ngn_hosts (
            member  TEXT PRIMARY KEY,  -- one scheduler, across its restarts
            host    TEXT NOT NULL,
            version TEXT NOT NULL,
            seen_at BIGINT NOT NULL,
            stopped INTEGER NOT NULL,
            serial  BIGINT NOT NULL,
            CONSTRAINT another_scheduler_has_this_identity CHECK (serial > 0)
        )""",
        """CREATE TABLE ngn_fires (
            key           TEXT NOT NULL,
            scheduled_for BIGINT NOT NULL,
            last_for      BIGINT NOT NULL,  -- a skipped row can stand for a range of fires
            fires         BIGINT NOT NULL DEFAULT 1,
            trigger       TEXT NOT NULL,
            status        TEXT NOT NULL,
            reason        TEXT,
            detail        TEXT,
            skip_reason   TEXT,
            host          TEXT NOT NULL,
            run_id        BIGINT,  -- NULL while nobody has claimed it
            attempt       INTEGER,
            started_at    BIGINT,
            ended_at      BIGINT,
            exit_code     INTEGER,
            signal        INTEGER,
            member        TEXT,
            process       TEXT,
            claimed_at    BIGINT,
            hold_until    BIGINT,
            locks         TEXT,  -- a JSON list
            kill          TEXT,  -- why its host is asked to end it
            teller        TEXT,  -- of a lost run: the process that alerts on it, '' until one does
            reported      INTEGER NOT NULL DEFAULT 0,  -- its own host has sent its outcome
            PRIMARY KEY (key, scheduled_for)
        )""",
        f"CREATE INDEX ngn_fires_open ON ngn_fires (key, scheduled_for) WHERE {OPEN}",
        "CREATE INDEX ngn_fires_to_kill ON ngn_fires (member) WHERE kill IS NOT NULL",
        "CREATE INDEX ngn_fires_to_tell ON ngn_fires (teller) WHERE teller IS NOT NULL",
        "CREATE INDEX ngn_fires_by_time ON ngn_fires (scheduled_for)",
        """CREATE TABLE ngn_tasks (
            key             TEXT PRIMARY KEY,
            pruned_until    BIGINT NOT NULL DEFAULT 0,  -- no fire up to here can be claimed again
            failures        BIGINT NOT NULL DEFAULT 0,
            last_success_at BIGINT,
            ended_at        BIGINT,
            member          TEXT,  -- who ended its latest fire, and in which turn
            turn            BIGINT NOT NULL DEFAULT 0,
            success_turn    BIGINT NOT NULL DEFAULT 0,  -- these two decide `after`
            began_turn      BIGINT NOT NULL DEFAULT 0
        )""",
        """CREATE TABLE ngn_pauses (
            key        TEXT PRIMARY KEY,
            since      BIGINT,  -- NULL once resumed
            until      BIGINT,
            reason     TEXT,
            changed_at BIGINT NOT NULL,
            turn       BIGINT NOT NULL
        )""",
    ],
    [
        "ALTER TABLE ngn_fires ADD COLUMN side_run INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE ngn_fires ADD COLUMN request TEXT",  # JSON: see upstream.py
        # The process inside which it runs, if it cannot outlive that: see workers.py.
        "ALTER TABLE ngn_fires ADD COLUMN worker TEXT",
        "ALTER TABLE ngn_fires ADD COLUMN turn BIGINT",  # in which its host sent its outcome
        """UPDATE ngn_fires AS f SET turn = t.success_turn FROM ngn_tasks t
        WHERE f.key = t.key AND f.status = 'success' AND f.ended_at = t.last_success_at""",
        "ALTER TABLE ngn_hosts ADD COLUMN labels TEXT",  # a JSON list
        "UPDATE ngn_hosts SET labels = '[]'",
        # Release 0.1 checks the version only as it connects, and would go on with its own ctx.kv.
        # This fails its next exchange, as the new column does by itself in SQLite.
        """{postgres_only ALTER TABLE ngn_hosts ADD CONSTRAINT
            the_tables_are_from_a_newer_ngnd_so_upgrade_this_host CHECK (labels IS NOT NULL)}""",
        # JSON: the result, the end of the output and so on. See `outbox.encode_end`.
        "ALTER TABLE ngn_fires ADD COLUMN report TEXT",
        "ALTER TABLE ngn_fires ADD COLUMN report_bytes INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE ngn_fires ADD COLUMN job_locks TEXT",  # a JSON list: see job_locks.py
        "ALTER TABLE ngn_fires ADD COLUMN last_write TEXT",  # see keys.py
        "ALTER TABLE ngn_fires ADD COLUMN drop_cause TEXT",  # JSON: see faults.py
        "ALTER TABLE ngn_fires ADD COLUMN drop_turn BIGINT",  # in which that last changed
        "CREATE INDEX ngn_fires_dropped ON ngn_fires (key, last_for) WHERE drop_cause IS NOT NULL",
        "CREATE INDEX ngn_fires_by_drop ON ngn_fires (drop_turn) WHERE drop_turn IS NOT NULL",
        f"""CREATE INDEX ngn_fires_unsuccessful ON ngn_fires (status, scheduled_for)
        WHERE {UNSUCCESSFUL}""",
        f"""CREATE INDEX ngn_fires_unsuccessful_by_key ON ngn_fires (key, status, scheduled_for)
        WHERE {UNSUCCESSFUL}""",
        "ALTER TABLE ngn_tasks ADD COLUMN failed_at BIGINT",
        "ALTER TABLE ngn_tasks ADD COLUMN one_off_until BIGINT",  # a one-off job's last time
        "CREATE INDEX ngn_tasks_by_turn ON ngn_tasks (turn)",
        """CREATE TABLE ngn_acks (
            key    TEXT NOT NULL,
            kind   TEXT NOT NULL,  -- of fault
            at     BIGINT NOT NULL,
            reason TEXT NOT NULL,
            turn   BIGINT NOT NULL,
            PRIMARY KEY (key, kind)
        )""",
        """CREATE TABLE ngn_offers (
            key           TEXT NOT NULL,
            scheduled_for BIGINT NOT NULL,
            request       TEXT NOT NULL,  -- JSON, see offers.py
            turn          BIGINT NOT NULL,
            PRIMARY KEY (key, scheduled_for)
        )""",
        "CREATE INDEX ngn_offers_by_turn ON ngn_offers (turn)",
        """CREATE TABLE ngn_keys (
            id             TEXT PRIMARY KEY,  -- a digest of the next two
            task           TEXT NOT NULL,
            name           TEXT NOT NULL,
            value          TEXT,  -- NULL once deleted
            source         TEXT NOT NULL,  -- of the definition that stored it
            host           TEXT NOT NULL,
            updated_at     BIGINT NOT NULL,
            overruled_host TEXT  -- whose value it replaced, if it was moved from a history
        )""",
        "CREATE INDEX ngn_keys_by_task ON ngn_keys (task)",
        "CREATE INDEX ngn_keys_deleted ON ngn_keys (updated_at) WHERE value IS NULL",
        """CREATE TABLE ngn_key_moves (
            member      TEXT NOT NULL,
            task        TEXT NOT NULL,
            moved_until BIGINT NOT NULL,
            PRIMARY KEY (member, task)
        )""",
    ],
]


def version(connection: DatabaseConnection) -> int:
    """How many of `STEPS` the database has had."""
    [found] = connection.exchange([], ["SELECT 1 AS found WHERE {has_schema}"], {})
    if not found:
        return 0
    [[row]] = connection.exchange([], ["SELECT max(version) AS version FROM ngn_schema"], {})
    if row["version"] > len(STEPS):
        raise CoordinatorError("its tables are from a newer ngnd; upgrade this host")
    return int(row["version"])


def migrate(connection: DatabaseConnection) -> None:
    """Bring the tables up to date. If hosts race, exactly one of them applies each step."""
    while (current := version(connection)) < len(STEPS):
        begin_step = [
            "{schema_lock}",
            "CREATE TABLE IF NOT EXISTS ngn_schema (version INTEGER PRIMARY KEY)",
            f"INSERT INTO ngn_schema VALUES ({current + 1})",
        ]
        try:
            connection.exchange([*begin_step, *STEPS[current]], [], {})
        except CoordinatorError:
            if version(connection) == current:  # otherwise another host has applied it
                raise
