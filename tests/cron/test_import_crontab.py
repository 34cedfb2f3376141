"""ngn import-crontab. tests/e2e/test_crontab.py compares its results with a real cron."""

import os
import random
import subprocess

import pytest
import yaml

from ngnd.cli import crontabs
from ngnd.cli.main import main
from ngnd.core.definitions.yaml_text import yaml_definitions
from tests.support.project import BIN


@pytest.fixture
def convert(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(crontabs, "PAM_FILES", [tmp_path / "locale"])
    monkeypatch.setattr(crontabs, "PAM_CONF", tmp_path / "pam_env.conf")
    monkeypatch.setattr(crontabs, "PAM_SESSION", tmp_path / "session")
    monkeypatch.setattr(crontabs, "LOGIN_DEFS", tmp_path / "login.defs")

    def run(text, *flags, status=0):
        (tmp_path / "tab").write_bytes(text if isinstance(text, bytes) else text.encode() + b"\n")
        flags = flags or ("--user", "root")
        got = main(["import-crontab", str(tmp_path / "tab"), *flags, "--timezone", "Asia/Tokyo"])
        out, run.remarks = capsys.readouterr()
        assert got == status, run.remarks
        tasks = yaml.safe_load(out)
        ours = yaml_definitions(out.encode(), "out", "out")
        assert [one.fields["command"] for one in ours] == [task["command"] for task in tasks]
        assert [one.fields["env"] for one in ours] == [task["env"] for task in tasks]
        run.text = out
        return tasks

    return run


def test_a_user_given_as_a_file_gets_the_flag(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["import-crontab", "daemon"]) == 1
    assert "--user daemon" in capsys.readouterr().err


def test_the_user_is_named_as_for_crontab(convert):
    assert convert("@daily true", "-u", "daemon")[0]["user"] == "daemon"


def test_a_task_behaves_as_under_cron(convert):
    (task,) = convert('MAILTO=""\n07\t04 * *\t7\troot\tsync-it', "--system")
    assert task == {
        "key": "root-sync-it-" + task["key"][-6:],
        "schedule": "07 04 * * 7",
        "timezone": "Asia/Tokyo",
        "user": "root",
        "command": "sync-it",
        "shell": "/bin/sh",
        "cwd": os.path.expanduser("~root"),
        "env": {"SHELL": "/bin/sh", "PATH": "/usr/bin:/bin", "LANG": "C", "MAILTO": ""},
        "overlap": "allow",
        "timeout": "none",
        "allow_setuid": True,
        "leftovers": "wait",
        "notify": "none",
    }


@pytest.mark.parametrize(
    ("text", "command", "stdin"),
    [
        ("backup now", "backup now", None),
        ("mail ops%Hi%Bye", "mail ops", "Hi\nBye\n"),
        (r"date +\%F", "date +%F", None),
        (r"a\\b \x%c\\d\%%", r"a\b \x", "c\\\\d%\n"),
        ('[ -x /j ] && /j "a: b" # c', '[ -x /j ] && /j "a: b" # c', None),
        ("A=1 run", "A=1 run", None),
        ("true \t", "true", None),
        (r"echo \ ", r"echo \ ", None),
    ],
)
def test_commands(convert, text, command, stdin):
    (task,) = convert(f"0 1 * * * {text}")
    assert (task["user"], task["command"], task.get("stdin")) == ("root", command, stdin)


def test_any_command_survives_yaml(convert):
    rng = random.Random(0)
    alphabet = [*" \t'\"#:-{}[]&!|>`@?,é\x1b\x85\u2028\U0001f600", ": ", "null", "0755"]
    commands = ["".join(rng.choices(alphabet, k=6)).lstrip(" \t") + "x" for _ in range(200)]
    tasks = convert("\n".join(f"#{command}\n@daily {command}" for command in commands))
    assert [task["command"] for task in tasks] == commands


def test_variables_apply_to_the_lines_below(convert, tmp_path):
    (tmp_path / "locale").write_text('LANG="de_DE.UTF-8"\nPATH=/ignored\n')
    one, two = convert('A = " x "\n@daily one\nA=$HOME/y\nSHELL=/bin/bash\nHOME=/srv\n@daily two')
    assert (one["env"]["A"], two["env"]["A"]) == (" x ", "$HOME/y")
    assert (two["shell"], two["cwd"]) == ("/bin/bash", "/srv")
    assert (one["env"]["LANG"], one["env"]["PATH"]) == ("de_DE.UTF-8", "/usr/bin:/bin")
    assert "tab:3: $ and ~ are not expanded" in convert.remarks


def test_the_umask_that_pam_gave(convert, tmp_path):
    (tmp_path / "session").write_text("session optional\tpam_umask.so\n")
    (tmp_path / "login.defs").write_text("#UMASK 022\nUMASK\t027\nUSERGROUPS_ENAB yes\n")
    tasks = convert("@daily root x\n@daily daemon x\n@daily nobody x", "--system")
    assert [task["umask"] for task in tasks] == ["027", "007", "027"]


def test_mailto(convert):
    one, two = convert('MAILTO=a,b\n@daily one\nMAILTO=""\n@daily two')
    assert one["notify"] == {"to": ["mailto:a", "mailto:b"], "output": True, "recovery": False}
    assert two["notify"] == "none"


@pytest.mark.parametrize("command", ["job | grep x || true", "grep x log | mail ops", "sync now"])
def test_no_remark_on_a_line_that_is_fine(convert, command):
    convert(f"@daily {command}")
    assert "tab:1" not in convert.remarks


def test_a_mailto_that_is_no_address_loses_no_job(convert):
    one, two = convert("MAILTO=/dev/null\n@daily one\nMAILTO=a,<b>\n@daily two")
    assert (one["notify"], two["notify"]["to"]) == ("none", ["mailto:a"])
    assert "tab:2" not in convert.remarks
    assert "tab:4: <b> in MAILTO is not a mail address" in convert.remarks


def test_jobs_beside_a_line_that_cron_rejects_are_disabled(convert):
    (task,) = convert("@daily good\n61 * * * * bad", status=1)
    assert task["enabled"] is False
    assert (
        "# Disabled, because cron ignored its whole file: line 2 has a bad minute" in convert.text
    )
    assert "enabled" not in convert("@daily good\n0 0 30 2 * never", status=1)[0]


def test_shared_values_stand_once(convert):
    lines = [f"{minute} 1 * * * job{minute}" for minute in range(30)]
    tasks = convert("\n".join(["A=1", *lines[:20], "B=2", *lines[20:]]))
    assert [task["env"].get("B") for task in tasks] == [None] * 20 + ["2"] * 10
    assert convert.text.count("PATH") == convert.text.count("timeout") == 1
    assert len(convert.text.splitlines()) < 180


def test_sharing_changes_no_value(convert):
    rng = random.Random(0)
    for _ in range(20):
        settings = rng.choices(["A=1", "A=2", "B=1", "MAILTO=a", "HOME=/srv", "#"], k=6)
        jobs = [
            f"{rng.choice(['@daily', '@reboot'])} {rng.choice(['root', 'nobody'])} job{number}"
            for number in range(6)
        ]
        lines = [line for pair in zip(settings, jobs, strict=True) for line in pair]
        together = convert("\n".join(lines), "--system")
        index = rng.randrange(6)
        assert convert("\n".join([*settings[: index + 1], jobs[index]]), "--system") == [
            together[index]
        ]


def test_a_task_for_each_script_of_a_folder(convert, tmp_path):
    folder = tmp_path / "cron.daily"
    folder.mkdir()
    for name, mode in {"b": 0o755, "a": 0o755, "a.dpkg-old": 0o755, "off": 0o644}.items():
        (folder / name).touch(mode)
    line = f"25 6 * * * root test -x /no || {{ cd / && run-parts --report {folder}; }}"
    tasks = convert(line, "--system", "--split")
    assert {task["key"]: task["command"] for task in tasks} == {
        f"cron.daily/{name}": f"test -x /no || {{ cd / && {folder}/{name}; }}" for name in "ab"
    }
    assert {task["exclusive"] for task in tasks} == {str(folder)}


def test_keys_do_not_depend_on_order(convert):
    blocks = ["A=1\n@daily a", "A=2\n@daily a", "A=1\n@hourly a", "A=1\n@daily cd /x && nice b.sh"]

    def by_key(order):
        return {task["key"]: task for task in convert("\n".join(order))}

    assert by_key(blocks) == by_key(blocks[::-1])
    assert [key[:6] for key in by_key(blocks)] == ["root-a"] * 3 + ["root-b"]


@pytest.mark.parametrize(
    ("text", "schedule", "remark"),
    [
        ('0 3 * * * echo "$(date +%F)"', "0 3 * * *", "broken under cron too"),
        ("CRON_TZ=Europe/Rome\n0 6 * * * report", "0 6 * * *", "Debian's was assumed"),
        ("@reboot agent &", "@reboot", "background"),
        ("*/90 * * * * x", "*/60 * * * *", "only ever matched its first value"),
        ("0 5,22-2 * * * x", "0 5 * * *", "matched nothing"),
        ("@daily test -e /run/systemd/system || scrub", "@daily", "looks for systemd"),
        ("0 0 * jul * [ -x /j ] && /j", "0 0 * jul *", "counts as failed"),
        ("@daily root backup", "@daily", "give --system"),
        ("@daily www-data php cron.php", "@daily", "give --system"),
        ("@daily nobody php cron.php", "@daily", "give --system"),
        ("@daily ! test -e flag && run", "@daily", "move the test to `condition`"),
        ("@daily pgrep app && reload", "@daily", "move the test to `condition`"),
        ("@daily job 2>&1 | grep -v 'a|b' >> log 2>&1", "@daily", "`success_codes: [0, 1]`"),
        ("@daily /usr/bin/flock -n /run/x.lock job", "@daily", "`success_codes: [0, 1]`"),
        ("@daily run-parts /etc/cron.daily", "@daily", "--split"),
    ],
)
def test_remarks(convert, text, schedule, remark):
    assert convert(text)[0]["schedule"] == schedule
    assert remark in convert.remarks


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("61 * * * * x", "minute 61"),
        ("* * * * x", "five time fields"),
        ("* * * * * * x", "sixth"),
        ("5/20 * * * * x", "5-59/20"),
        ("0 0 * * 5#2 x", "no L or #"),
        ("0 0 * * sat-sun x", "never matched"),
        ("0 0 30 2 * x", "never comes"),
        ("@manual x", "@manual"),
        ("@daily %x", "no command"),
        ('A="x" y', "quotes"),
        ("@daily caf\udce9", "not UTF-8"),
    ],
)
def test_what_cannot_be_carried_over_is_named_and_the_rest_is_kept(convert, line, message):
    text = f"# caf\udce9\n{line}\n@daily good\n".encode(errors="surrogateescape")
    assert [task["command"] for task in convert(text, status=1)] == ["good"]
    assert "tab:2: not imported: " in convert.remarks
    assert message in convert.remarks


def test_files_as_people_save_them(convert):
    clean = "A=é\n\n  #0 1 * * * old\n@daily one%x\n"
    expected = convert(clean)
    assert len(expected) == 1
    for variant in (clean.replace("\n", "\r\n"), "\ufeff" + clean, clean.rstrip()):
        assert convert(variant.encode()) == expected
    assert convert(clean.encode("utf-16"), status=1) == []
    assert "UTF-16" in convert.remarks
    assert convert("# nothing") == []


def test_a_piped_crontab_does_not_land_in_a_file_that_anyone_can_read(tmp_path):
    target = tmp_path / "out.yaml"
    with target.open("w") as out:
        target.chmod(0o644)
        tab = b"PASSWORD=x\n@daily one\n"
        subprocess.run([BIN / "ngn", "import-crontab"], input=tab, stdout=out, check=True)
    assert target.stat().st_mode & 0o777 == 0o600
    assert yaml.safe_load(target.read_text())[0]["user"] == crontabs.caller()
