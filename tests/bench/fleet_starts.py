"""How late a job starts in a fleet of three, beside a scheduler that is alone.

    python -m tests.bench.fleet_starts [--fires N]

The delay is from the due time to the job's own reading of the clock, under the process executor.
The server is a throw-away PostgreSQL on loopback that syncs its disk.
"""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from tests.support import postgres, wait_for
from tests.support.named_hosts import NamedHosts

WARM_UP_FIRES = 7  # until every host has heard of the others


def start_delays_ms(url, names, fires):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(NamedHosts(Path(folder))) as hosts,
    ):
        command = 'echo $EPOCHREALTIME $NGN_SCHEDULED_FOR >> "$NOTES"'
        hosts.define({"key": "job", "schedule": "* * * * * *", "command": command})
        for name in names:
            hosts.start(name, url)
        wanted = len(hosts.notes()) + WARM_UP_FIRES + fires
        wait_for(lambda: len(hosts.notes()) >= wanted, "the fires", 2 * wanted + 30)
        return [float(started) * 1000 - int(due) for started, due in hosts.notes()[-fires:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--fires", type=int, default=60)
    fires = parser.parse_args().fires
    with postgres.Postgres(durable=True) as server:
        for label, url, names in (("alone", None, "a"), ("three hosts", server.database(), "abc")):
            delays = start_delays_ms(url, names, fires)
            print(
                f"{label:<12} median {statistics.median(delays):.1f} ms, worst {max(delays):.1f} ms"
            )


if __name__ == "__main__":
    main()
