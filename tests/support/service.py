"""The installed system service on a test host, driven as its operator would."""

import json
import shlex
import textwrap
import time

from tests.support import wait_for

HISTORY = "/var/lib/ngn/ngn.sqlite"
DEFINITIONS = "/var/lib/ngn/definitions.sqlite"

RESET = """
systemctl stop ngnd.service ngn.slice && systemctl stop ngn.slice
rm -rf /etc/ngn.yaml /etc/ngn.d /var/lib/ngn /var/lib/ngn-data /srv/test
rm -rf /etc/systemd/system/ngnd.service.d
mkdir -m 755 /etc/ngn.d && mkdir -m 777 /srv/test
systemctl reset-failed && systemctl daemon-reload
journalctl -q --rotate && rm -f /*/log/journal/*/*@*
systemctl start ngnd
"""


class Service:
    """Jobs of any user may write in /srv/test."""

    def __init__(self, host, timeout_s=60, poll_interval_s=0.05):
        self.host = host
        self.timeout_s, self.poll_interval_s = timeout_s, poll_interval_s
        self.run = host.run
        self.sh = host.sh

    def reset(self):
        """Back to a new install, with an empty journal."""
        self.sh(RESET)

    def write(self, path, text, mode=0o644):
        """Save a file by rename, with its text dedented. A relative path is below /etc/ngn.d."""
        save = f"""cd /etc/ngn.d && path={shlex.quote(path)} && folder=$(dirname "$path") &&
            mkdir -p "$folder" && cat > "$folder/.draft" && chmod {mode:o} "$folder/.draft" &&
            mv "$folder/.draft" "$path" """
        self.sh(save, stdin=textwrap.dedent(text))

    def define(self, key, **fields):
        """Save a task, which is manual unless it has a schedule. JSON is YAML too."""
        if not fields.keys() & {"schedule", "every", "after"}:
            fields["schedule"] = "@manual"
        self.write(f"{key}.yaml", json.dumps(fields, indent=1))

    def ngn(self, *args):
        """The report of a command, whatever its exit status."""
        done = self.run(shlex.join(["ngn", *map(str, args), "--json"]))
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def rows(self, sql):
        query = ["sqlite3", "-readonly", "-json", "-cmd", ".timeout 30000", HISTORY, sql]
        return json.loads(self.sh(shlex.join(query)) or "[]")

    def runs(self, key, where="1"):
        return self.rows(f"SELECT * FROM task_runs WHERE task = '{key}' AND ({where}) ORDER BY id")

    def wait(self, condition, what):
        def look():
            # Without the sleep, polling would starve the host.
            return condition() or time.sleep(self.poll_interval_s)

        return wait_for(look, what, self.timeout_s)

    def wait_runs(self, key, where="status IN ('success', 'failure')", count=1):
        """The task's rows that match, once there are `count` of them."""

        def enough():
            rows = self.runs(key, where)
            return len(rows) >= count and rows

        return self.wait(enough, f"{count} run(s) of {key} with {where}")

    def wait_until(self, script):
        """The output of a script, once it succeeds."""
        return self.wait(lambda: _succeeded(self.run(script)), script).stdout.strip()

    def start(self, key):
        """Apply what has been saved, trigger the task, and return its row once it runs."""
        return self._triggered(key, "status != 'pending'")

    def trigger(self, key):
        """Apply what has been saved, run the task, and return its row once it has ended."""
        return self._triggered(key, "status NOT IN ('pending', 'running')")

    def ended(self, run):
        where = f"id = {run['id']} AND status NOT IN ('pending', 'running')"
        return self.wait_runs(run["task"], where)[0]

    def logs(self, run):
        """A run's log, as lines."""
        rows = self.rows(f"SELECT value FROM logs WHERE task_run_id = {run['id']} ORDER BY seq")
        return [line for row in rows for line in row["value"].split("\n")]

    def journal(self, *matches):
        text = self.sh(f"journalctl --sync; journalctl -q -a -o json {shlex.join(matches)}")
        return [json.loads(line) for line in text.splitlines()]

    def scopes(self):
        listing = self.sh("systemctl list-units --all --plain --no-legend --full 'ngn-*.scope'")
        return [line.split()[0] for line in listing.splitlines()]

    def daemon_pid(self):
        return int(self.sh("systemctl show --value -p MainPID ngnd"))

    def define_pulse(self, every="1s", **fields):
        """A task that keeps its own record of its fires, in /srv/test/pulse."""
        command = "echo $NGN_SCHEDULED_FOR >> /srv/test/pulse"
        self.define("pulse", every=every, command=command, **fields)

    def hold(self, key):
        """Start a run that prints its pid, and goes on until it is released."""
        # `read -t` sleeps without a fork, which is dear in the VM.
        wait = "exec 3<> <(:); until test -e /srv/test/release; do read -t 0.2 -u 3 || :; done"
        self.define(key, command=f"echo $$; {wait}; echo after; exit 7")
        run = self.start(key)
        self.wait(lambda: self.logs(run), "the job's first line")
        return run

    def assert_ends_as_released(self, held):
        self.sh("touch /srv/test/release")
        run = self.ended(held)
        assert (run["status"], run["reason"], run["exit_code"]) == ("failure", "exit", 7), run
        assert self.logs(run)[1:] == ["after"]
        assert self.runs(run["task"]) == [run]

    def now(self):
        return int(self.sh("date +%s%3N"))

    def _triggered(self, key, where):
        before = self.rows("SELECT coalesce(max(id), 0) AS id FROM task_runs")[0]["id"]
        self.sh(f"ngn reload; ngn trigger {shlex.quote(key)}")
        return self.wait_runs(key, f"id > {before} AND trigger = 'manual' AND {where}")[0]


def _succeeded(done):
    return done if done.returncode == 0 else None
