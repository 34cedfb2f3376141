"""The same lines under Debian's cron and as imported tasks, on one tick."""

import json
import shlex

import pytest
import yaml

PROBE = """\
#!/usr/bin/python3 -I
import json, os, sys
start = open("/proc/self/environ").read().split("\\0")[:-1]
env = dict(pair.split("=", 1) for pair in start)
side = "ngn" if "NGN_TASK" in env else "cron"
seen = {
    "argv": sys.argv[1:],
    "stdin": sys.stdin.read(),
    "ids": [os.getuid(), os.getgid(), sorted({*os.getgroups(), os.getgid()})],
    "cwd": os.getcwd(),
    "umask": os.umask(0o22),
    "setuid": "NoNewPrivs:\\t0" in open("/proc/self/status").read(),
    "env": {name: value for name, value in env.items() if not name.startswith("NGN_")},
}
with open(f"/srv/test/.{os.getpid()}", "w") as file:
    json.dump(seen, file)
os.rename(file.name, f"/srv/test/{sys.argv[1]}.{side}")
"""
SENDMAIL = """\
#!/bin/sh
{ echo "$@"; cat; } > /srv/test/.message$$ && mv /srv/test/.message$$ /srv/test/message$$
"""
SYSTEM = """\
MAILTO=/dev/null
* * * * * app /srv/test/probe discarded; echo "word from discarded"
MAILTO=""
*\t*  * *\t0-7\tapp\t/srv/test/probe tabs
* * * * * root /srv/test/probe root
* * * * * app cd / && run-parts --report /srv/test/parts
SHELL=/bin/bash
HOME=/srv/test
PATH=/srv/test:/bin
* * * * * app probe bash {a,b} $0
"""
USERS = r"""
* * * * * /srv/test/probe plain now; echo "word from plain"
MAILTO=a,b
* * * * * /srv/test/probe mailed; echo "word from mailed"
MAILTO=""
* * * * * /srv/test/probe silent; echo "word from silent"
* * * * * /srv/test/probe input ops%Hi%Bye
* * * * * /srv/test/probe escapes +\%F 'a\\b' 'c\d'%e\%f\\g%%h\i%
* * * * * /srv/test/probe cut +%F
* * * * * [ -x /srv/test/probe ] && /srv/test/probe comment "a: b" 'é' # c
#* * * * * /srv/test/probe retired
* * * * * sleep 12 && /srv/test/probe background &
A = " x"
B='y "z"'
* * * * * /srv/test/probe quoted
A=$HOME/y # z
LOGNAME=other
CRON_TZ=Asia/Tokyo
TZ=Asia/Tokyo
* * * * * /srv/test/probe unexpanded "$A"
"""
CASES = """tabs root bash plain mailed discarded silent input escapes cut comment background quoted
    unexpanded script"""
ENVIRONMENT = """\
FROM_PAM="a b"
PW=abc#def
QUOTED_HASH="a#b"
export EXPORTED='a b'
  INDENTED=a"b"c
JOINED=a\\
b
LITERAL=a\\nb$HOME
BAD NAME=1
IN_BOTH=environment
"""
PAM_CONF = r"""
PLAIN DEFAULT=one
FALLBACK DEFAULT="a b" OVERRIDE=${UNSET}
EXPANDED DEFAULT=x OVERRIDE=${PLAIN}:${PW}:@{HOME}:@{PAM_USER}:@{SHELL}
EMPTY DEFAULT=""
ESCAPED DEFAULT=\$a\@b
IN_BOTH DEFAULT=conf
"""
# Each of these shares a file with a good line. Cron says whether that line then runs.
NEIGHBOURS = [
    "61 * * * * root x",
    "* * * * x",
    "* * * * * * root x",
    "5/20 * * * * root x",
    "*/0 * * * * root x",
    "*/90 0 1 1 * root x",
    "0 0 L * * root x",
    "0 0 ? * * root x",
    "0 0 1 1 5#2 root x",
    "0 0 * * 1, root x",
    "0 0 * * monday root x",
    "0 0 * * sat-sun root x",
    "0 0 30 2 * root x",
    "@YEARLY root x",
    "@yearly ghost x",
    "@yearly root " + "x" * 998,
    "@yearly root " + "x" * 999,
    'A="x" y',
    "A=",
    "A B=1",
    "\r",
]
# And each of these is done to a file that has only a good line.
CHANGES = [
    "chmod 664 $f",
    "chmod 600 $f",
    "chown app $f",
    "ln $f /srv/test/link-$f",
    "mv $f /srv/test/target-$f && ln -s /srv/test/target-$f $f",
    "mv $f /srv/test/target-$f && ln -s /srv/test/target-$f $f && chown -h app $f",
    "truncate -s -1 $f",
    r"sed -i '1i \\xef\xbb\xbf# note' $f",
]

SET_UP = """
useradd -m -G users app
cp -a /etc/environment /etc/security/pam_env.conf /srv/test
test ! -e /usr/sbin/sendmail && ln -s /srv/test/sendmail /usr/sbin/sendmail
"""
TEAR_DOWN = """
systemctl stop cron; rm -f /etc/ngn.d/*; systemctl stop ngn.slice
crontab -r -u app; crontab -r -u daemon; rm -f /etc/cron.d/case*; userdel -rf app
cp -a /srv/test/environment /etc; cp -a /srv/test/pam_env.conf /etc/security
[ "$(readlink /usr/sbin/sendmail)" != /srv/test/sendmail ] || rm /usr/sbin/sendmail
"""


@pytest.fixture
def host(box):
    box.write("/srv/test/probe", PROBE, 0o755)
    box.write("/srv/test/sendmail", SENDMAIL, 0o755)
    box.sh(SET_UP)
    box.sh("cat >> /etc/environment", stdin=ENVIRONMENT)
    box.sh("cat >> /etc/security/pam_env.conf", stdin=PAM_CONF)
    box.timeout_s = 180
    yield box
    box.run(TEAR_DOWN)


def add_doubtful_files(host):
    """Returns what is special about each, by the name of the file that its good line makes."""
    cases = {f"case{number}": case for number, case in enumerate([*NEIGHBOURS, *CHANGES])}
    script = "cd /etc/cron.d; mkdir -m 777 /srv/test/ran\n"
    for name, case in cases.items():
        script += f"f={name}; echo '* * * * * root touch /srv/test/ran/{name}' > $f\n"
        script += f"{case}\n" if case in CHANGES else f"echo {shlex.quote(case)} >> $f\n"
    script += """echo '* * * * * touch /srv/test/ran/spool' | crontab -u daemon -
        chmod 644 /var/spool/cron/crontabs/daemon"""
    host.sh("sh -e", stdin=script)
    return cases | {"spool": "a user's crontab of mode 644"}


def assert_enabled_only_if_cron_ran_it(host, cases):
    imports = "ngn import-crontab --system; ngn import-crontab --user daemon"
    enabled = {}
    for command in imports.split("; "):
        for task in yaml.safe_load(host.run(command).stdout):
            enabled[task["command"].removeprefix("touch /srv/test/ran/")] = "enabled" not in task
    ran = host.sh("ls /srv/test/ran").split()
    assert 0 < len(ran) < len(cases)
    assert {name: case for name, case in cases.items() if enabled[name] != (name in ran)} == {}


def test_a_job_cannot_tell_the_difference(host):
    host.write("/etc/cron.d/cases", SYSTEM)
    host.sh("crontab -u app -", stdin=USERS)
    host.write("/srv/test/parts/one", "#!/bin/sh\nexec /srv/test/probe script\n", 0o755)
    doubtful = add_doubtful_files(host)
    host.sh("""set -e; systemctl unmask -q cron; systemctl restart cron
        ngn import-crontab --split /etc/cron.d/cases > /etc/ngn.d/system.yaml
        ngn import-crontab --user app > /etc/ngn.d/app.yaml
        echo '@reboot /srv/test/probe boot &' | ngn import-crontab > /etc/ngn.d/boot.yaml
        ngn reload""")
    report = host.ngn("doctor")
    assert len(report["also_in_cron"]) == len(CASES.split())

    for case in CASES.split():
        text = host.wait_until(f"cd /srv/test && cat {case}.cron && echo && cat {case}.ngn")
        cron, ngn = map(json.loads, text.splitlines())
        # Cron sets no USER, and with no LANG leaves a job in the C locale.
        cron["env"] = {"USER": cron["env"]["LOGNAME"], "LANG": "C"} | cron["env"]
        assert ngn == cron, case
    assert not host.sh("ls /srv/test | grep -E 'retired|boot' || true")
    assert_enabled_only_if_cron_ran_it(host, doubtful)

    mails = {"cron": set(), "ngn": set()}
    host.wait_until("[ $(ls /srv/test/message* | wc -l) -ge 5 ]")
    for name in host.sh("ls /srv/test/message*").split():
        text = host.sh(f"cat {name}")
        recipients = text.partition("\n")[0].split()[-1].split(",")
        word = text.rpartition("word from ")[2].split()[0]
        mails["ngn" if "X-Ngn-Event" in text else "cron"] |= {(to, word) for to in recipients}
    assert mails["ngn"] == mails["cron"] == {("app", "plain"), ("a", "mailed"), ("b", "mailed")}


def test_debians_own_files_are_imported_whole(box):
    done = box.run("ngn import-crontab --system > /srv/test/debian.yaml")
    assert done.returncode == 0, done.stderr
    lines = box.sh("cat /etc/crontab /etc/cron.d/* | grep -c '^[0-9*@]'")
    report = box.ngn("check", "/srv/test/debian.yaml")
    assert (len(report["tasks"]), report["errors"]) == (int(lines), [])
