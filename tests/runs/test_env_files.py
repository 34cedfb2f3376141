"""Files of variables: systemd's dialect, lists of them, and a project's `.env`."""

import json
import os
import random

import pytest

from ngnd.core.env_file import EnvFileError, parse_env_file

MANUAL = 'schedule: "@manual"\n'


def parsed(text):
    return parse_env_file(text.encode(), "vars")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r'A="pa\$\$word"', "pa$$word"),
        ("; a comment\nA=1", "1"),
        (r'A="C:\new\table"', r"C:\new\table"),
        (r"A='a\\b'", r"a\\b"),
        (r"A=a\ b\\c", r"a b\c"),
        ("A=one \\\ntwo", "one two"),
        ('A="one\ntwo"', "one\ntwo"),
        ("A=it's", "it's"),
        ("  A = padded  ", "padded"),
        ("export A=1", "1"),
        ("A=1 # a comment", "1"),
        ('A="1 # no comment" # a comment', "1 # no comment"),
        ("A= # a comment", ""),
        ("A=#fff", "#fff"),
        (r"A=1 \# no comment", "1 # no comment"),
        ("\ufeffA=é \\\r\nb\r\n\r\n", "é b"),
        ("# C:\\\nA=1", "1"),
    ],
)
def test_a_value_is_read_as_systemd_reads_it_with_export_and_comments_too(text, value):
    assert parsed(text) == {"A": value}


@pytest.mark.parametrize(
    "line", ["B hunter2", 'B="hunter2', "B='a' 'hunter2", "2B=hunter2", "B=hunter2\0", "=hunter2"]
)
def test_a_bad_line_is_named_but_not_quoted(line):
    with pytest.raises(EnvFileError, match=r"^vars:4: ") as error:
        parsed(f'A="one\ntwo"\n\n{line}\nC=1\n')
    assert "hunter2" not in str(error.value)


def random_assignments(seed, count):
    """Lines that systemd accepts, with no `export` and no comment after a value."""
    rng = random.Random(seed)

    def some(*pieces):
        return "".join(rng.choices(pieces, k=rng.randrange(5)))

    escapes = ("\\\\", "\\$", '\\"', "\\'", "\\`", "\\n", "\\ ", "\\#", "\\\n")
    plain = ("a", "é", " ", "\t", "$B", "${B}", "=", ";", "%h", "x#")

    def value():
        single = f"""'{some(*plain, '"', chr(92), chr(10), " #")}'"""
        double = f'''"{some(*plain, *escapes, "'", chr(10), " #")}"'''
        start = rng.choice(["a", "x#", *escapes])
        unquoted = start + some(*plain, *escapes, "'", '"')
        return some(single, double, " ") + rng.choice(["", unquoted])

    between = ("", "\n", "; it's a comment\n", '  # "another\n', " \t\n")
    return "".join(
        f"{rng.choice(between)}{some(' ')}V{number}{some(' ')}={value()}\n"
        for number in range(count)
    )


def test_a_job_gets_what_a_systemd_service_gets(box):
    def variables(listing):
        pairs = (entry.partition("=") for entry in json.loads(listing))
        return {name: value for name, _, value in pairs if name[0] == "V" and name[1:].isdigit()}

    text = random_assignments(seed=1, count=1500)
    box.sh("cat > /srv/test/vars", stdin=text)
    script = (
        "import json, os, sys;"
        " json.dump([f'{n}={v}' for n, v in os.environ.items()], open(sys.argv[1], 'w'))"
    )
    box.write("/srv/test/dump.py", script)
    dump = "python3 /srv/test/dump.py"
    box.sh(f"systemd-run -q --wait -p EnvironmentFile=/srv/test/vars {dump} /srv/test/systemd")
    box.define("job", command=f"{dump} /srv/test/ngn".split(), env_file="/srv/test/vars")
    assert box.trigger("job")["status"] == "success"
    expected = variables(box.sh("cat /srv/test/systemd"))
    assert len(expected) == 1500
    assert variables(box.sh("cat /srv/test/ngn")) == expected


def test_later_files_win_and_only_dot_env_is_dotenv_and_yields_to_the_caller(project):
    project.write(".env", 'TAB="a\\tb"\nSTAGE=file\nFIRST=dotenv\n')
    project.write("one.env", 'FIRST=one\nSECOND=one\n; note\nRAW="a\\tb\\$"\n')
    project.write("two.env", "SECOND=two\n")
    command = "command: [printenv, TAB, STAGE, FIRST, SECOND, RAW]"
    project.write("tasks/job.yaml", f"{MANUAL}env_file: [one.env, two.env]\n{command}")
    done = project.ngn("run:once", "job", env={**os.environ, "STAGE": "caller", "FIRST": "caller"})
    assert done.stdout.splitlines() == ["a\tb", "caller", "one", "two", "a\\tb$"]


def test_doctor_names_the_values_that_the_last_release_read_differently(project):
    project.write(".env", 'DOTENV="a\\tb"\n')
    project.write("job.env", 'SAME="a b"\nPASSWORD="hunter\\$2"\n')
    project.write("tasks/job.yaml", f"{MANUAL}env_file: [job.env, .env]\ncommand: x")
    checks = json.loads(project.ngn("doctor", "--json").stdout)["checks"]
    [detail] = [check["detail"] for check in checks if check["name"] == "env_file"]
    assert "read PASSWORD in" in detail and detail.endswith("used by job")
    assert "hunter" not in detail
