"""A real scheduler of release 0.1.0, in a fleet whose tables a newer one migrates."""

import subprocess
import sys

from tests.support import postgres, release, wait_for
from tests.support.project import Project

RUN_THE_DAEMON = "import sys, ngnd.cli.service as service; sys.exit(service.main())"


def test_it_stops_running_shared_fires_and_says_why(project, released_source, tmp_path):
    url, trace = postgres.shared().database(), tmp_path / "trace"
    old = Project(tmp_path / "old")
    for name, member in (("old", old), ("new", project)):
        member.configure(f"coordinator: {url}")
        command = f"echo $NGN_SCHEDULED_FOR {name} >> {trace}"
        member.write("tasks/shared.yaml", f"{{every: 1s, command: '{command}'}}")

    def fires():
        lines = trace.read_text().splitlines() if trace.exists() else []
        return sorted(line.split() for line in lines)

    with (old.root / "daemon.log").open("w") as log:
        argv = [sys.executable, "-c", RUN_THE_DAEMON, "--root", old.root]
        old.daemon = subprocess.Popen(argv, cwd=released_source, stdout=log, stderr=log)
    try:
        wait_for(fires, "a fire on the old host", seconds=90)
        assert old.rows("SELECT version FROM daemon") == [{"version": "0.1.0"}]
        project.start()
        message = "its tables are from a newer ngnd; upgrade this host"
        wait_for(lambda: message in str(old.ask("status")), "the message", seconds=60)
        assert "from_a_newer_ngnd_so_upgrade_this_host" in old.log
        count = len(fires())
        wait_for(lambda: len(fires()) >= count + 4, "fires on the new host", seconds=90)
    finally:
        old.close()

    assert [name for _, name in fires()[-3:]] == ["new"] * 3
    assert len({at for at, _ in fires()}) == len(fires())
    (query,) = release.examples(released_source / "man/ngn-fleet.7.md", "sql")
    assert "success" in str(postgres.query(url, query))
