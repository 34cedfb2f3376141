"""What the system service trusts: file ownership, and the rights of confined sources."""

import contextlib
import json
import os
import sqlite3
import subprocess

import pytest

from ngnd.core.problem import RefusedError
from ngnd.sources import lines
from ngnd.sources.sqlite import CREATE_TABLE
from ngnd.system.trust import only_root_can_change
from tests.support import wait_for
from tests.support.catalog import TASK

NOBODY = 65534


@pytest.fixture
def app(service):
    """An application's database, in WAL mode and closed, and a way to fill it."""
    folder = service.root / "app"
    folder.mkdir()
    path = folder / "app.db"

    def fill(settings=None, source=None, **rows):
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as db, db:
            db.execute("PRAGMA journal_mode = wal")
            db.execute(CREATE_TABLE)
            for key, options in rows.items():
                db.execute(
                    "REPLACE INTO task_definitions (key, expression, options) VALUES (?, ?, ?)",
                    (key, "@manual", json.dumps({"command": ["true"]} | options)),
                )
        for owned in (folder, path):
            os.chown(owned, NOBODY, NOBODY)
        path.chmod(0o600)
        setting = {"type": "sqlite", "path": str(path), "name": "app", "users": ["nobody"]}
        service.write(
            "ngn.yaml", json.dumps({"sources": [setting | (source or {})]} | (settings or {}))
        )
        return path

    return fill


@pytest.mark.parametrize(
    "make_unsafe",
    ["chmod o+w sub/job.yaml", "chown nobody sub/job.yaml", "chmod 1777 sub", "chmod 777 ."],
)
def test_what_others_can_change_is_refused_until_fixed(service, make_unsafe):
    path = service.define("sub/job.yaml", "old")
    service.start()
    subprocess.run(make_unsafe, shell=True, cwd=service.folder, check=True)
    path.write_text(TASK.format("new"))
    service.wait_problem("run: ch")
    assert service.program("sub/job") == service.start().program("sub/job") == "old"
    subprocess.run("chown -R root .; chmod -R 755 .", shell=True, cwd=service.folder, check=True)
    wait_for(lambda: service.program("sub/job") == "new" and not service.problems)


@pytest.mark.parametrize(
    "make_unsafe", [lambda p: p.chmod(0o666), lambda p: os.chown(p, NOBODY, 0)]
)
def test_the_suggested_fix_runs_nothing_that_is_in_a_files_name(service, tmp_path, make_unsafe):
    path = service.define("a b;touch injected;$(touch injected).yaml")
    make_unsafe(path)
    fix = only_root_can_change(str(path)).partition("; run: ")[2]
    subprocess.run(fix, shell=True, cwd=tmp_path, check=False)
    assert not (tmp_path / "injected").exists()
    assert only_root_can_change(str(path)) is None


def test_a_link_does_not_bypass_the_check(service):
    target = service.define("../theirs/job.yaml")
    os.chown(target.parent, NOBODY, NOBODY)
    (service.folder / "file.yaml").symlink_to(target)
    (service.folder / "folder").symlink_to(target.parent)
    service.start()
    assert (service.tasks, len(service.problems)) == ({}, 2)


def test_settings_that_others_can_change_are_refused(service):
    service.write("ngn.yaml", "").chmod(0o666)
    with pytest.raises(RefusedError, match="chmod go-w"):
        service.settings()


def test_a_service_task_runs_as_ngn_and_takes_full_paths_only(service):
    service.write("ngn.yaml", "")
    service.define("plain.yaml")
    service.write("tasks/relative.yaml", TASK.format("x") + "env_file: .env")
    plain = service.start().tasks["plain"]
    assert (plain.user, plain.cwd, plain.origin.trusted) == ("ngn", None, True)
    assert "full path" in service.problems[0].message


def test_a_row_gets_nothing_that_its_user_lacks(service, app):
    private = service.write("private/token", "hunter2")
    private.parent.chmod(0o700)
    refused = {
        "user": {"user": "root"},
        "group": {"group": "root"},
        "nice": {"nice": -1},
        "allow_setuid": {"allow_setuid": True},
        "env_file": {"env_file": str(private)},
        "secrets.T": {"secrets": {"T": f"{private}-that-does-not-exist"}},
        "target": {"command": [str(private)]},
        "cwd": {"cwd": str(private.parent)},
        "limits.io_weight": {"limits": {"io_weight": 5000}},
        "limits.open_files": {"limits": {"open_files": 1 << 20}},
        "ping": {"ping": "http://127.0.0.1:1/"},
        "notify.to": {"notify": {"to": "mailto:root"}},
    }
    settings = {"defaults": {"user": "root", "nice": -5, "allow_setuid": True, "timeout": "1m"}}
    app(settings, fine={"env_file": "/etc/passwd", "exclusive": "db"}, **refused)
    service.start().reload()
    assert {problem.key: problem.field for problem in service.problems} == {k: k for k in refused}
    (fine,) = service.tasks.values()
    assert (fine.user, fine.nice, fine.allow_setuid, fine.timeout) == (
        "nobody",
        None,
        False,
        60_000,
    )
    assert (fine.exclusive, fine.origin.trusted) == (("db@app",), False)


def test_a_step_gets_nothing_that_its_own_user_lacks(service, app):
    private = service.write("private/token", "hunter2")
    private.parent.chmod(0o700)

    def with_step(**parts):
        return {"command": None, "steps": [{"name": "a", "command": ["true"], **parts}]}

    refused = {
        "steps.user": with_step(user="daemon"),
        "steps.secrets.T": with_step(user="nobody", secrets={"T": str(private)}),
        "steps.secrets.U": with_step(user="nobody") | {"secrets": {"U": str(private)}},
        "steps.cwd": with_step(user="nobody", cwd=str(private.parent)),
        "steps.command": with_step(user="nobody", command=[str(private)]),
        "steps.nice": with_step(user="nobody") | {"nice": -1},
        "finally.user": {"finally": {"command": ["true"], "user": "daemon"}},
    }
    fine = with_step(user="nobody", cwd="~")
    app(source={"users": ["root", "nobody"]}, fine=fine, **refused)
    service.start().reload()
    assert {problem.key: problem.field for problem in service.problems} == {k: k for k in refused}
    (step,) = service.tasks["fine"].target.steps
    assert (step.user, step.cwd) == ("nobody", os.path.expanduser("~nobody"))


def test_a_source_must_be_granted_private_accounts_and_gets_its_own(service, app):
    service.write("tasks/job.yaml", f"{TASK.format('true')}\nuser: private")
    roots = service.start().tasks["job"].user
    app(job={"user": "private"}, other={"user": "private"})
    service.reload()
    assert "may only run as nobody" in service.wait_problem("may only run as").message

    (service.root / "tasks/job.yaml").write_text("# gone")
    (closed := service.write("closed", "x")).chmod(0o640)
    secrets = {"KEY": {"path": str(closed), "as": "file"}}
    rows = {"job": {}, "other": {}, "greedy": {"secrets": secrets}, "thief": {"user": roots}}
    app(source={"users": ["private"]}, **rows)
    service.reload()
    assert {(problem.key, problem.field) for problem in service.problems} == {
        ("greedy", "secrets.KEY"),
        ("thief", "user"),
    }
    users = {roots, service.tasks["job"].user, service.tasks["other"].user}
    assert len(users) == 3 and all(user.startswith("ngn-") and len(user) < 32 for user in users)


def test_an_edit_is_checked_against_current_permissions(service, app):
    (shared := service.write("shared.env", "A=b")).chmod(0o644)
    app(early={"env_file": str(shared)})
    service.start().wait_program("early", "true")
    shared.chmod(0o600)
    app(late={"env_file": str(shared)})
    assert service.wait_problem("may not read").key == "late"


def test_a_source_can_be_granted_channels_locks_and_pings(service, app):
    grants = {"channels": "ops", "locks": "db", "ping": True}
    wants = {"notify": {"to": "ops"}, "exclusive": "db", "ping": "http://127.0.0.1:1/"}
    app({"channels": {"ops": {"command": "cat"}}}, grants, job=wants)
    service.start().reload()
    assert (service.problems, service.tasks["job"].exclusive) == ([], ("db",))


@pytest.mark.parametrize("apply", ["reload", "start"])
def test_a_last_good_version_does_not_outlive_its_rights(service, app, apply):
    app(source={"users": ["nobody", "daemon"]}, job={"user": "daemon"}, other={})
    service.start().reload()
    assert service.tasks["job"].user == "daemon"
    app()
    getattr(service, apply)()
    assert list(service.tasks) == ["other"]


def test_reading_leaves_no_root_owned_file_beside_the_database(service, app):
    path = app(job={})
    service.start().wait_program("job", "true")
    assert {file.stat().st_uid for file in path.parent.iterdir()} == {NOBODY}


def test_an_application_cannot_point_the_service_at_a_database_owned_by_root(service, app):
    path = app(job={})
    secret = path.rename(service.root / "secret.db")
    os.chown(secret, 0, 0)
    path.symlink_to(secret)
    os.lchown(path, NOBODY, NOBODY)
    service.start().wait_problem("one user's link to another's file")
    assert service.tasks == {}


@pytest.mark.parametrize("suffix", ["", "-journal", "-wal"])
def test_a_fifo_does_not_hang_the_service(service, app, suffix):
    path = app(job={})
    fifo = path.with_name(path.name + suffix)
    fifo.unlink(missing_ok=True)
    os.mkfifo(fifo)
    service.start().wait_problem("not an ordinary file")


def test_a_line_file_that_is_swapped_after_its_check_is_not_followed(tmp_path, monkeypatch):
    path, closed = tmp_path / "crons", tmp_path / "closed"
    path.write_text("@daily handler:mine\n")
    closed.write_text("not for the application\n")
    read_file = lines.read_file

    def swap_then_read(name):
        path.unlink()
        path.symlink_to(closed)
        return read_file(name)

    monkeypatch.setattr(lines, "read_file", swap_then_read)
    assert lines.FileSource(path, foreign=True).read() == ["@daily handler:mine"]


def test_an_application_cannot_point_the_service_at_a_line_file_owned_by_root(service):
    link = service.root / "crons"
    link.symlink_to(service.write("closed", "@daily file:/bin/true name=job\n"))
    os.lchown(link, NOBODY, NOBODY)
    source = {"type": "file", "path": str(link), "users": ["nobody"]}
    service.write("ngn.yaml", json.dumps({"sources": [source]}))
    service.start().wait_problem("one user's link to another's file")
    assert service.tasks == {}
