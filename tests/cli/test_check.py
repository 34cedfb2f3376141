"""`ngn check`: across files, for runs that would always fail, and for another machine."""

import json
import os
import random
import re
import resource
import subprocess
from pathlib import Path

import pytest

from ngnd.cli.main import main
from ngnd.cli.preflight import is_plainly_valid
from tests.support.project import BIN

DAILY = 'schedule: "@daily"\n'
JOB = DAILY + "command: 'true'\n"
FOLLOWER = "after: [{}]\ncommand: 'true'\n"


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs the command in this process, and gives its errors and warnings as text."""
    monkeypatch.setattr("gc.disable", lambda: None)

    def check(*args):
        status = main(["check", *map(str, args), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == (1 if report["errors"] else 0)
        return tuple(
            [
                f"{Path(one['file']).name}:{one['line']}: {one['field']}: {one['message']}"
                for one in found
            ]
            for found in (report["errors"], report["warnings"])
        )

    return check


@pytest.fixture
def in_project(check, project):
    return lambda *args: check("--root", project.root, *args)


def test_an_unknown_upstream_is_an_error_for_a_folder_and_a_warning_for_a_file(project, in_project):
    project.write("tasks/live.yaml", JOB)
    project.write("new/good.yaml", FOLLOWER.format("live"))
    bad = project.write("new/bad.yaml", FOLLOWER.format("nosuch"))
    finding = ["bad.yaml:1: after: no task has the key nosuch"]
    assert in_project(bad.parent) == (finding, [])
    assert in_project(bad) == ([], finding)
    assert in_project(bad.with_name("good.yaml")) == ([], [])


def test_a_key_of_another_file_is_an_error_for_a_folder_and_a_warning_for_a_file(
    project, in_project
):
    project.write("tasks/live.yaml", JOB)
    same_file = project.write("new/live.yaml", JOB)
    assert in_project(same_file) == in_project(same_file.parent) == ([], [])
    other_file = project.write("tasks/sub/other.yaml", JOB + "key: live")
    [error], no_warnings = in_project(other_file.parent)
    assert re.match(r"other.yaml:1: key: live is already defined at .*tasks/live.yaml:1", error)
    assert in_project(other_file) == (no_warnings, [error])


def test_a_file_is_warned_of_a_cycle_or_a_follower_that_it_would_break(project, in_project):
    project.write("tasks/first.yaml", JOB)
    project.write("tasks/second.yaml", FOLLOWER.format("first"))
    _, [cycle] = in_project(project.write("new/first.yaml", FOLLOWER.format("second")))
    assert "makes a cycle (first after second after first)" in cycle
    _, [orphan] = in_project(project.write("new/first.yaml", JOB + "key: renamed"))
    assert orphan.startswith("second.yaml:1: after: no task has the key first")


def test_new_settings_are_warned_of_the_tasks_that_they_would_break(project, in_project):
    project.configure("channels: {ops: {command: cat}}")
    project.write("tasks/job.yaml", JOB + "notify: {to: ops}")
    for text in ("max_running: 4", '{"max_running": 4}', "env_file: none"):
        errors, [warning] = in_project(project.write("source", text))
        assert errors == []
        assert warning.startswith("job.yaml:3: notify.to: with these settings: 'ops' is not a")


def test_a_source_that_has_been_emptied_is_an_error_as_it_is_for_the_scheduler(project, in_project):
    project.configure("sources: [{type: file, path: lines.txt}]")
    project.write("lines.txt", "@daily file:/bin/true\n")
    project.start().write("lines.txt", "# nothing\n")
    [rejected] = project.ask("reload")["problems"]
    [error], _ = in_project()
    assert "the source is empty" in error and "the source is empty" in str(rejected)


ALWAYS_FAILING = [
    ('command: date\nenv: {PATH: "/opt/bin:$PATH"}', "3: env.PATH: $PATH is not expanded"),
    ("command: date\ncondition: [ -d /srv ]", "3: condition: is a list to YAML, and its first"),
    ("command: [ls -l /srv]", "2: command: is a list to YAML"),
    ('command: echo "unclosed', "2: command: bash cannot parse it (line 1: unexpected EOF"),
    ("command: if true", "2: command: bash cannot parse it"),
    ("command: cat <(date)\nshell: /bin/dash", "2: command: dash cannot parse it"),
    ("command: date\ncondition: test -d /srv &&", "3: condition: bash cannot parse it"),
    ("steps: [{name: dump, command: echo (}]", "2: steps.dump: bash cannot parse it"),
    ("command: date\nfinally: [ -d /srv ]", "3: finally: is a list to YAML"),
    ("steps: [{name: a, command: date, env: {PATH: $PATH}}]", "steps.a.env.PATH: $PATH is not"),
    ("command: date\nenv_file: bad.env", "bad.env:2: write NAME=value"),
    ("command: date\nenv_file: tasks", "tasks is not an ordinary file"),
]


def test_what_fails_every_run_is_an_error_with_its_fix(project, in_project):
    project.write("bad.env", "A=1\nB hunter2\n")
    for number, (fields, _) in enumerate(ALWAYS_FAILING):
        project.write(f"tasks/job{number:02}.yaml", 'schedule: "@manual"\n' + fields)
    errors, _ = in_project()
    project.start()
    for number, ((_, expected), error) in enumerate(zip(ALWAYS_FAILING, errors, strict=True)):
        assert error.startswith(f"job{number:02}.yaml:") and expected in error
        assert project.trigger(f"job{number:02}")["status"] == "failure"


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ('command: date\nenv: {PATH: "/usr/bin:$PATH"}', "$PATH is not expanded"),
        ("command: date\nenv: {OUT: $HOME/out}", "$HOME is not expanded"),
        ("command: [date, '>', /tmp/x]", "no shell reads its >"),
        ("command: date\nsandbox: {writable: /no/such}", "/no/such does not exist"),
        ("steps: [{name: a, command: date, cwd: /no/such}]", "/no/such does not exist"),
        ("command: /no/such --full > out", "its program /no/such does not exist"),
        ("command: no-such-tool --full", "its program no-such-tool is not on its PATH"),
        ("command: [no-such-tool, --full]", "its program no-such-tool is not on its PATH"),
        ("steps: [{name: a, command: date, env: {PATH: /no:/etc}}]\nshell: /bin/sh", "date is not"),
        ("command: passwd\nenv: {PATH: /etc}\nshell: /bin/sh", None),
        ("command: no-such-tool\nenv: {PATH: 'bin:/usr/bin'}", None),
        ("command: no-such-tool\nenv_file: /etc/os-release", None),
        ("command: cd /tmp && date", None),
        ("command: for x in a; do date; done", None),
        ("command: work () { date; }; work", None),
        ("command: A=1 date", None),
        ("command: ./built-by-then", None),
        ("command: /no/such || date", None),
        ("command: /no/$SUCH/tool", None),
        ("command: date\nenv: {PASSWORD: pa$$word}", None),
        ("command: |\n  shopt -s extglob\n  ls !(a|b)", None),
        ("command: touch RAN; echo $(touch RAN)", None),
        ("command: print('a'\nshell: python3", None),
        ("command: 'echo ('\nenabled: false", None),
    ],
)
def test_what_may_work_is_no_error(project, in_project, fields, warning):
    project.write("tasks/job.yaml", DAILY + fields.replace("RAN", f"{project.root}/ran"))
    errors, warnings = in_project()
    assert errors == []
    assert [warning in found for found in warnings] == ([True] if warning else [])
    assert not (project.root / "ran").exists()


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_a_script_that_no_shell_is_asked_about_is_valid(shell):
    rng = random.Random(1)
    pieces = ["a", "a", "b=1", "$x", "||", "&&", ">>", "2>&1", "if", "do"]
    pieces += "a$2|;&><'\"(){}`\\#!\n"
    scripts = {
        "".join(rng.choice(pieces) + rng.choice(("", " ", " ")) for _ in range(rng.randint(1, 7)))
        for _ in range(50_000)
    }
    plain = sorted(filter(is_plainly_valid, scripts))
    assert len(plain) > 500
    subprocess.run([shell, "-n"], input="\n".join(plain), text=True, check=True)


def test_a_projects_dot_env_that_cannot_be_parsed_is_an_error(project, in_project):
    project.write(".env", "A='unclosed\n")
    [error], _ = in_project()
    assert ".env:1: write NAME=value" in error


def test_more_open_files_than_the_host_allows_are_named(project, in_project):
    beyond = 1 + max(
        resource.getrlimit(resource.RLIMIT_NOFILE)[1], int(Path("/proc/sys/fs/nr_open").read_text())
    )
    project.write("tasks/job.yaml", JOB + f"limits: {{open_files: {min(beyond, 1 << 30)}}}")
    _, [warning] = in_project()
    assert warning.startswith("job.yaml:3: limits.open_files: is over the hard limit")


def test_names_that_a_task_file_sets_in_vain_get_their_right_spelling(project, in_project):
    code = """\
        timing = "@daily"
        timeout = "1s"
        TIMEZONE: str = "Europe/Berlin"
        retries = 3
        user = "used below"
        def task(ctx): print(user)
        def on_failure(error, ctx): pass
        async def onSuccess(ctx): pass
        def on_complete(ctx): pass
        steps = ["a task file cannot have this field"]
        steps = ["a task file cannot have this field"]
        """
    project.write("tasks/job.py", code)
    assert in_project() == (
        [],
        [
            'job.py:2: timeout: is ignored; write ngn = {"timeout": ...}',
            'job.py:3: TIMEZONE: is ignored; write ngn = {"timezone": ...}',
            "job.py:4: retries: is ignored; write retry = ...",
            "job.py:7: on_failure: is ignored; write def on_error(error, ctx)",
            "job.py:8: onSuccess: is ignored; write def on_success(ctx)",
        ],
    )


def test_a_task_file_that_parses_but_does_not_compile_is_an_error(project, in_project):
    project.write("tasks/job.py", 'timing = "@daily"\ndef task(ctx):\n    await ctx\n')
    [error], _ = in_project()
    assert error.startswith("job.py:3: None: not valid Python: 'await' outside async")


def test_a_required_mount_behind_a_link_is_an_error(project, in_project):
    (project.root / "link").symlink_to("/proc")
    project.write("tasks/job.yaml", f"{JOB}requires: {project.root}/link")
    [error], _ = in_project()
    assert error.startswith("job.yaml:3: requires:") and error.endswith("write /proc")


FOR_ANOTHER_HOST = """\
schedule: "@daily"
command: [/opt/shop/bin/backup]
user: shop-backup
requires: [shop-db.service, /srv/nas]
finally: {command: "true", user: private}
group: shop-data
cwd: ~/dumps
env_file: /etc/shop/env
secrets: {TOKEN: /etc/shop/token}
limits: {cpu: 50%, io_weight: 10}
nice: -5
sandbox: {syscalls: "@of-a-newer-systemd"}
notify: {to: ops}
"""


@pytest.fixture
def repository(tmp_path):
    """Definitions for a service on another host, as a checkout has them."""
    folder = tmp_path / "checkout/ngn.d"
    folder.mkdir(parents=True)
    (folder / "backup.yaml").write_text(FOR_ANOTHER_HOST)
    (folder / "upload.yaml").write_text(FOLLOWER.format("backup"))
    (folder.parent / "ngn.yaml").write_text("channels: {ops: {command: cat}}\n")
    for path in folder.parent.rglob("*"):
        path.chmod(0o777)
    return folder.parent


def test_offline_ignores_this_host_but_keeps_the_services_rules(check, repository):
    settings, folder = repository / "ngn.yaml", repository / "ngn.d"
    assert "there is no user shop-backup" in check("--settings", settings, folder)[0][0]
    assert check("--offline", "--settings", settings, folder) == ([], [])
    assert check("--offline", folder, settings) == ([], [])
    assert "'ops' is not a channel" in check("--offline", folder)[0][0]
    (folder / "relative.yaml").write_text(JOB + "cwd: data")
    (folder / "greedy.yaml").write_text(JOB + "limits: {open_files: 1048576}")
    [error], [warning] = check("--offline", "--settings", settings, folder)
    assert "cwd: must be a full path" in error
    assert "is over the hard limit of 524288" in warning
    settings.write_text("port: 4545")
    [error], _ = check("--offline", "--settings", settings, folder)
    assert "port: is for projects only" in error


def test_offline_follows_match_and_cannot_know_the_keys_of_other_sources(check, repository):
    settings, folder = repository / "ngn.yaml", repository / "ngn.d"
    settings.write_text("match: up*.yaml")
    finding = ["upload.yaml:1: after: no task has the key backup"]
    assert check("--offline", "--settings", settings, folder) == (finding, [])
    settings.write_text("match: up*.yaml\nsources: [{type: file, path: /srv/shop/tasks.txt}]")
    assert check("--offline", "--settings", settings, folder) == ([], finding)


def test_the_manuals_recipe_checks_a_repository_without_its_users(repository):
    manual = (Path(__file__).parents[2] / "man/ngn.1.md").read_text()
    [recipe] = re.findall(r"```bash\n(# In CI.*?)```", manual, re.DOTALL)
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}"}

    def run_recipe():
        argv = ["bash", "-ec", recipe]
        return subprocess.run(argv, cwd=repository, env=env, capture_output=True, text=True)

    done = run_recipe()
    assert (done.returncode, done.stderr) == (0, "2 valid tasks, no errors\n")
    (repository / "ngn.d/backup.yaml").rename(repository / "ngn.d/dump.yaml")
    done = run_recipe()
    assert done.returncode == 1
    assert "upload.yaml:1: after: no task has the key backup" in done.stderr
