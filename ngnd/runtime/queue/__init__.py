"""Job queues in a task's SQLite database: see ngn-queues(7)."""
