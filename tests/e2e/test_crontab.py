"""The same lines under Debian's cron and as imported tasks, on one tick."""

import json

import pytest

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
MAILTO=""
*\t*  * *\t0-7\tapp\t/srv/test/probe tabs
* * * * * root /srv/test/probe root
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
CASES = "tabs root bash plain mailed silent input escapes cut comment background quoted unexpanded"

SET_UP = """
useradd -m -G users app
cp -a /etc/environment /srv/test/environment
echo 'FROM_PAM="a b"' >> /etc/environment
test ! -e /usr/sbin/sendmail && ln -s /srv/test/sendmail /usr/sbin/sendmail
"""
TEAR_DOWN = """
systemctl stop cron; rm -f /etc/ngn.d/*; systemctl stop ngn.slice
crontab -r -u app; rm -f /etc/cron.d/cases; userdel -rf app
cp -a /srv/test/environment /etc/environment
[ "$(readlink /usr/sbin/sendmail)" != /srv/test/sendmail ] || rm /usr/sbin/sendmail
"""


@pytest.fixture
def host(box):
    box.write("/srv/test/probe", PROBE, 0o755)
    box.write("/srv/test/sendmail", SENDMAIL, 0o755)
    box.sh(SET_UP)
    box.timeout_s = 180
    yield box
    box.run(TEAR_DOWN)


def test_a_job_cannot_tell_the_difference(host):
    host.write("/etc/cron.d/cases", SYSTEM)
    host.sh("crontab -u app -", stdin=USERS)
    host.sh("""set -e; systemctl unmask -q cron; systemctl restart cron
        ngn import-crontab /etc/cron.d/cases > /etc/ngn.d/system.yaml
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
