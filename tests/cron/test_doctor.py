import json

import pytest

from ngnd.cli import crontabs
from ngnd.cli.main import main


@pytest.fixture
def doctor(project, tmp_path, monkeypatch, capsys):
    for name in ("SYSTEM", "DROP_INS", "SPOOL"):
        monkeypatch.setattr(crontabs, name, str(project.root / name.lower()))
    monkeypatch.setattr(crontabs, "DAEMONS", [tmp_path])
    project.write("spool/app", "")

    def run(*flags):
        status = main(["--root", str(project.root), "doctor", *flags])
        out = capsys.readouterr().out
        return status, json.loads(out) if flags else out

    return run


def test_a_lack_is_a_fault_only_once_a_task_needs_it(doctor, project):
    status, report = doctor("--json")
    states = {check["name"]: check["state"] for check in report["checks"]}
    assert (status, report["executor"]) == (0, "process")
    assert states["scopes"] == states["memory"] == states["cpu"] == "limited"
    project.write("tasks/busy.yaml", "{every: 1h, command: x, limits: {cpu: 50%}}")
    status, text = doctor()
    assert status == 1
    assert "busy: limits.cpu: cannot be enforced" in text


def test_a_missing_mailer(doctor, project):
    project.configure("channels: {ops: {mail: root, sendmail: /no/such}}")
    status, text = doctor()
    assert status == 1
    assert "alerts need /no/such" in text


def test_commands_that_cron_also_runs(doctor, project):
    project.write("system", "@daily root backup  --all >/dev/null 2>&1\n@daily root other\n")
    project.write("drop_ins/old.dpkg-old", "@daily root report\n")
    project.write("spool/app", "#@daily report\n@daily date +\\%F\n@daily spare\n")
    project.write(
        "tasks/all.yaml",
        """
        - {key: backup, every: 1d, command: [backup, --all]}
        - {key: date, every: 1d, command: date +%F}
        - {key: report, every: 1d, command: report}
        - {key: spare, every: 1d, command: spare, enabled: false}
        """,
    )
    status, report = doctor("--json")
    assert status == 1
    assert report["also_in_cron"] == [
        {"key": "backup", "file": str(project.root / "system"), "line": 1},
        {"key": "date", "file": str(project.root / "spool/app"), "line": 2},
    ]
    assert "crontab -e -u app" in doctor()[1]


def test_settings_with_secrets_that_anyone_can_read(doctor, project):
    project.configure("channels: {chat: {webhook: 'https://chat.example/secret'}}")
    for mode, warned in ((0o644, True), (0o600, False)):
        (project.root / "ngn.yaml").chmod(mode)
        assert ("chmod o-r" in doctor()[1]) == warned
