"""check, list, explain, next and schema."""

import json

import pytest

BACKUP = """\
schedule: "30 2 * * *"
timezone: Europe/Berlin
command: "true"
env: {PASSWORD: hunter2}
timeout: 20m
"""
AFTER = ("--after", "2031-01-01T00:00Z")


def test_check_reports_tasks_and_errors(project, report):
    project.write("tasks/backup.yaml", BACKUP)
    done = project.ngn("check")
    assert done.returncode == 0
    assert "every day at 02:30 (Europe/Berlin)" in done.stdout
    typo = project.write("tasks/typo.yaml", "command: x\nschedule: '@daily'\ntimout: 1s\n")
    done = project.ngn("check")
    assert done.returncode == 1
    assert f"{typo}:3: timout:" in done.stderr
    assert "did you mean timeout?" in done.stderr
    found = report("check")
    assert [task["key"] for task in found["tasks"]] == ["backup"]
    [error] = found["errors"]
    assert error.items() >= {"file": str(typo), "line": 3, "field": "timout"}.items()
    assert error["message"]


def test_check_reads_a_named_file_whatever_its_extension(project):
    assert project.ngn("check", project.write("upload.tmp", BACKUP)).returncode == 0
    assert project.ngn("check", project.write("upload.tmp", "timeout: 30")).returncode == 1
    assert project.ngn("check", project.root / "missing.yaml").returncode == 1


def test_check_warns_of_what_this_host_cannot_enforce(project):
    project.write("tasks/backup.yaml", BACKUP + "limits: {cpu: 50%}")
    done = project.ngn("check")
    assert done.returncode == 0
    assert "this host would refuse backup: limits.cpu" in done.stderr


def test_check_warns_of_missing_paths_and_unread_files(project):
    project.write("tasks/a.yaml", "{every: 1h, command: [/no/tool], cwd: /no/folder}")
    project.write("tasks/b.yaml", "{every: 1h, command: [/bin/true], cwd: /}")
    for name in ("backup", "README", "_notes", "data.json", "script"):
        project.write(f"tasks/{name}", "text").chmod(0o755 if name == "script" else 0o644)
    done = project.ngn("check")
    assert done.returncode == 0
    program, cwd, unread, _ = done.stderr.splitlines()
    assert "/no/tool does not exist" in program
    assert "cwd /no/folder does not exist" in cwd
    assert "tasks/backup is not read" in unread


def test_check_reports_bad_settings(project, report):
    project.configure("max_running: lots")
    [error] = report("check")["errors"]
    assert error.items() >= {"file": project.locations.settings, "line": 2}.items()
    assert error["field"] == "max_running"


def test_tasks_are_known_before_any_scheduler_has_run(project, report):
    project.write("tasks/backup.yaml", BACKUP)
    project.write("tasks/off.yaml", "every: 5m\ncommand: x\nenabled: false\n")
    assert [(task["key"], task["enabled"]) for task in report("list")] == [
        ("backup", True),
        ("off", False),
    ]
    done = project.ngn("list")
    assert "disabled" in done.stdout
    assert "not running" in done.stderr
    assert report("next", "backup", *AFTER, "--count", 1) == ["2031-01-01T02:30:00+01:00"]
    assert report("next", "off") == []
    assert "did you mean backup?" in project.ngn("explain", "bakup").stderr


def test_list_follows_edits_made_while_the_scheduler_is_stopped(project, report):
    for key in ("edited", "broken", "garbled", "removed"):
        project.write(f"tasks/{key}.yaml", "schedule: '@manual'\ncommand: 'true'\n")
    project.start().trigger("edited")
    live = report("list")
    project.stop()
    assert report("list") == live

    project.write("tasks/edited.yaml", BACKUP)
    project.write("tasks/broken.yaml", BACKUP + "timout: 1s")
    project.write("tasks/garbled.yaml", "{")
    project.write("tasks/added.yaml", BACKUP)
    (project.root / "tasks/removed.yaml").unlink()
    stopped = {task["key"]: (task["schedule"], task["successes"]) for task in report("list")}
    assert stopped == {
        "added": ("30 2 * * *", 0),
        "broken": ("@manual", 0),
        "edited": ("30 2 * * *", 1),
        "garbled": ("@manual", 0),
    }
    assert "last good version" in project.ngn("explain", "broken").stderr
    project.start()
    assert stopped == {
        task["key"]: (task["schedule"], task["successes"]) for task in report("list")
    }


def test_explain_says_where_each_value_comes_from(project, report):
    project.configure("defaults: {retry: 2}")
    file = project.write("tasks/backup.yaml", BACKUP)
    fields = report("explain", "backup")["fields"]
    assert fields["timeout"] == {"value": "20m", "origin": f"{file}:5"}
    assert project.locations.settings in fields["retry"]["origin"]
    assert fields["overlap"] == {"value": "skip", "origin": "default"}
    project.start()
    assert report("explain", "backup")["fields"] == fields
    text = project.ngn("explain", "backup").stdout
    assert "backup.yaml:5" in text
    assert "PASSWORD" in text
    assert "hunter2" not in text + json.dumps(fields)


@pytest.mark.parametrize(
    ("flags", "fires"),
    [
        (["*/20 * * * * *", *AFTER], ["2031-01-01T00:00:20+00:00", "2031-01-01T00:00:40+00:00"]),
        (
            ["30 2 * * *", "--timezone", "Europe/Berlin", "--after", "2031-03-29T02:00"],
            ["2031-03-29T02:30:00+01:00", "2031-03-30T03:00:00+02:00"],
        ),
        (
            ["0 * * * *", "--timezone", "Europe/Berlin", "--after", "2031-10-26T01:30+02:00"],
            ["2031-10-26T02:00:00+02:00", "2031-10-26T02:00:00+01:00"],
        ),
    ],
)
def test_next_for_an_expression(report, flags, fires):
    assert report("next", "--count", 2, "--cron", *flags) == fires


def test_a_bad_expression_is_invalid(project):
    done = project.ngn("next", "--cron", "61 * * * *")
    assert (done.returncode, done.stdout) == (1, "")
    assert "61" in done.stderr


def test_next_merges_tasks_and_leaves_out_paused_ones(project):
    project.write("tasks/a.yaml", "schedule: 0 0 1 1 *\ncommand: 'true'")
    project.write("tasks/b.yaml", "schedule: 0 0 1 3,9 *\ncommand: 'true'")

    def keys():
        return "".join(line.split()[-1] for line in project.ngn("next", *AFTER).stdout.splitlines())

    assert keys() == "bbabb"
    project.start().ask("pause", task="b", duration=None, reason="")
    assert keys() == "aaaaa"


def test_next_counts_a_paused_task_from_the_end_of_its_pause(project):
    project.write("tasks/often.yaml", "every: 1h\ncommand: 'true'")
    project.write("tasks/seldom.yaml", "every: 36500d\ncommand: 'true'")
    project.start().ask("pause", task="often", duration=86_400_000, reason="")
    lines = project.ngn("next").stdout.splitlines()
    assert [line.split()[-1] for line in lines] == ["often"] * 5
    assert lines[0].split()[-2] in ("23h", "24h")


def test_list_says_the_same_of_any_text_with_the_scheduler_up_or_down(project, report):
    for key, text in {"büro": 'a "b" \\ \u202e \x9b 夜', "plain": "\x1b[2J\n", "off": ""}.items():
        task = {"schedule": "@manual", "command": "true", "enabled": key != "off"}
        project.write(f"tasks/{key}.yaml", json.dumps(task | {"description": text}))
    project.start().ask("pause", task="büro", duration=None, reason="")
    live, table = project.ngn("list", "--json").stdout, project.ngn("list").stdout
    project.stop()
    assert live.isascii()
    assert json.dumps(json.loads(live)) == json.dumps(report("list"))
    assert table == project.ngn("list").stdout
    assert [line.split()[4] for line in table.splitlines()[1:]] == ["paused", "disabled", "-"]


def test_schema_is_json_schema_with_every_field(project):
    from ngnd.core.definitions.fields import FIELDS

    text = project.ngn("schema").stdout
    assert "$schema" in json.loads(text)
    assert all(f'"{name}"' in text for name in FIELDS)
