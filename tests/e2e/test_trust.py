"""Who may define what: the service runs as root, and its sources may be an application's."""

import json
import re
import shlex

import pytest

TABLE = "CREATE TABLE jobs (key, schedule, command, options)"
SETTINGS = """
sources:
  - {type: sqlite, path: /srv/test/app.sqlite, query: SELECT * FROM jobs, users: [www-data]}
"""
FORBIDDEN_OPTIONS = {
    "as-root": ("user", "root"),
    "as-another": ("user", "ngn"),
    "foreign-group": ("group", "adm"),
    "closed-env": ("env_file", "/srv/test/closed"),
    "closed-secret": ("secrets", {"TOKEN": "/srv/test/closed"}),
    "eager": ("nice", -5),
    "setuid": ("allow_setuid", True),
}


def as_app(box, sql):
    command = ["sqlite3", "-cmd", ".timeout 30000", "/srv/test/app.sqlite", sql]
    box.sh(f"runuser -u www-data -- {shlex.join(command)}")


def add_row(box, key, command, schedule="* * * * * *", **options):
    as_app(box, f"INSERT INTO jobs VALUES {(key, schedule, command, json.dumps(options))}")


def test_an_applications_rows_get_nothing_that_its_user_lacks(box):
    box.write("/srv/test/closed", "TOKEN=not-for-the-app\n", mode=0o600)
    as_app(box, TABLE)
    for key, (field, value) in FORBIDDEN_OPTIONS.items():
        add_row(box, key, "touch /srv/test/ran", **{field: value})
    add_row(box, "honest", "id -un")
    box.write("/etc/ngn.yaml", SETTINGS)
    assert box.run("ngn reload").returncode == 1

    assert box.logs(box.wait_runs("honest", count=2)[0]) == ["www-data"]
    refused = {row["key"]: row["field"].split(".")[0] for row in box.rows("SELECT * FROM problems")}
    assert refused == {key: field for key, (field, _) in FORBIDDEN_OPTIONS.items()}
    assert box.rows("SELECT * FROM task_runs WHERE task != 'honest'") == []
    box.sh("test ! -e /srv/test/ran")


def test_a_file_that_is_closed_after_its_row_was_accepted_is_not_read(box):
    box.write("/srv/test/token", "TOKEN=at-first\n")
    as_app(box, TABLE)
    add_row(box, "reads", "echo $TOKEN", "@manual", env_file="/srv/test/token")
    box.write("/etc/ngn.yaml", SETTINGS)
    assert box.logs(box.trigger("reads")) == ["at-first"]

    box.write("/srv/test/token", "TOKEN=not-for-the-app\n", mode=0o600)
    assert box.run("ngn trigger reads --wait").returncode == 1
    assert box.runs("reads")[-1]["reason"] == "spawn"
    assert "not-for-the-app" not in box.sh("ngn sql 'SELECT * FROM logs'; ngn runs --json")


def test_definitions_that_others_can_change_are_refused(box):
    for key in ("good", "open", "theirs", "shared/inside"):
        box.define(key, command="true")
    box.sh("systemctl stop ngnd; rm -r /var/lib/ngn")
    box.sh("cd /etc/ngn.d; chmod 666 open.yaml; chown www-data theirs.yaml; chmod 777 shared")
    box.write("/srv/test/elsewhere.yaml", 'schedule: "@manual"\ncommand: "true"\n')
    box.sh("ln -s /srv/test/elsewhere.yaml /etc/ngn.d/linked.yaml; systemctl start ngnd")

    assert [task["key"] for task in box.ngn("list")] == ["good"]
    assert len(box.ngn("check")["errors"]) == 4

    box.sh("chmod 644 /etc/ngn.d/open.yaml")
    box.wait(lambda: "open" in [task["key"] for task in box.ngn("list")], "the fixed file")


@pytest.mark.parametrize(
    ("fields", "make_unsafe"),
    [
        ({"user": "root"}, "chown www-data _top.py"),
        ({"user": "root"}, "chmod 666 plain.py"),
        ({"user": "root"}, "chmod 777 _lib"),
        ({"user": "root"}, "mv _top.py /srv/test && ln -s /srv/test/_top.py ."),
        ({"sandbox": "strict"}, "chmod 666 _lib/deep.py"),
        ({"sandbox": "strict"}, "chown www-data _lib/deep.py"),
        ({"sandbox": "system"}, "chgrp www-data _top.py && chmod 664 _top.py"),
    ],
)
def test_a_helper_that_others_can_change_is_not_imported(box, fields, make_unsafe):
    for name in ("_top.py", "plain.py", "_lib/deep.py"):
        box.write(name, "print(__name__)\n")
    code = "def task(ctx):\n    import _top, plain, _lib.deep\n"
    box.write("job.py", f"timing = '@manual'\nngn = {fields}\n{code}")
    assert box.logs(box.trigger("job")) == ["_top", "plain", "_lib.deep"]

    box.sh(f"cd /etc/ngn.d && {make_unsafe}")
    run = box.trigger("job")
    refused = re.search(r"the helper (\S+) is refused: .*; run: ch", run["detail"])
    assert run["status"] == "failure"
    assert refused[1] not in box.logs(run)


def test_a_registry_that_others_can_change_is_not_imported(box):
    box.write("/etc/ngn.yaml", "handlers: _jobs:registry\n")
    box.write("_jobs.py", "import ngnd\nregistry = ngnd.Registry('job', lambda: 42)\n")
    box.define("job", target={"type": "handler", "key": "job"}, user="root")
    assert box.trigger("job")["result"] == "42"
    box.sh("chown www-data /etc/ngn.d/_jobs.py")
    assert "the helper _jobs is refused" in box.trigger("job")["detail"]
