"""ngn import-timer, with the same units run by systemd and as imported tasks."""

import json

import pytest
import yaml

from tests.support import SOAK, testbed
from tests.support.service import Service

UNITS = "/etc/systemd/system"
PROBE = """\
#!/usr/bin/python3 -I
import json, os, resource, subprocess, sys
print("seen", json.dumps({
    "argv": sys.argv[1:],
    "ids": [os.getuid(), os.getgid()],
    "cwd": os.getcwd(),
    "umask": os.umask(0),
    "nice": os.nice(0),
    "ionice": subprocess.getoutput("ionice"),
    "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "env": {name: value for name, value in os.environ.items() if name.startswith("T_")},
}))
sys.exit(3 if sys.argv[1] == "three" else 0)
"""
SERVICE = r"""
[Unit]
ConditionPathExists=|/no/such
ConditionPathExists=|/srv/test/probe
AssertPathIsDirectory=/srv/test
[Service]
Type=oneshot
User=nobody
Group=users
WorkingDirectory=/srv/test
UMask=0027
Nice=3
IOSchedulingPriority=6
LimitNOFILE=300
Environment="T_WORDS=a  *" T_UNIT=%n T_BOTH=unit "T_QUOTED='x y' z"
EnvironmentFile=-/no/such
EnvironmentFile=/srv/test/variables
ExecCondition=/bin/test -e /srv/test/variables
ExecStart=/bin/false
SuccessExitStatus=3
"""
DROP_IN = r"""
[Service]
Nice=7
ExecStartPre=+/srv/test/probe first
ExecStartPre=-/bin/false
ExecStart=
ExecStart=/srv/test/probe plain %i %I 100%% "a b" 'it\'s' \x41 * $$HOME \
    # a comment
    more ; /srv/test/probe three
ExecStart=/srv/test/probe expanded $T_WORDS ${T_WORDS}! $T_UNSET ${T_UNSET} $T_QUOTED a$T_BOTH
ExecStart=:/srv/test/probe literal ${T_WORDS}
ExecStartPost=/srv/test/probe post
ExecStopPost=/srv/test/probe last
"""
# Each call is harmless if it is allowed: it only asks, or sets what is set already, or is invalid.
TRIALS = """\
#!/usr/bin/python3 -I
import ctypes, json, mmap, os, socket, tempfile
libc = ctypes.CDLL(None, use_errno=True)
def works(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return error.errno == 22
    return True
def writable(path):
    return not os.statvfs(path).f_flag & os.ST_RDONLY
def capable(number):
    return int(open("/proc/self/status").read().split("CapPrm:")[1].split()[0], 16) >> number & 1
scratch = tempfile.NamedTemporaryFile()
can = {
    "usr": writable("/usr"),
    "etc": writable("/etc"),
    "var": writable("/var/lib"),
    "granted": writable("/srv/test"),
    "cgroups": writable("/sys/fs/cgroup"),
    "homes": os.path.exists("/home/marker"),
    "tmp": os.path.exists("/var/tmp/marker"),
    "devices": os.path.exists("/dev/marker"),
    "mknod": capable(27),
    "admin": capable(21),
    "network": os.readlink("/proc/self/ns/net") == os.environ["HOST_NET"],
    "clock": libc.adjtimex(ctypes.create_string_buffer(512)) >= 0,
    "hostname": works(socket.sethostname, socket.gethostname()),
    "write-execute": works(lambda: mmap.mmap(-1, 4096, prot=7)),
    "realtime": works(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(0)),
    "setuid-files": works(os.chmod, scratch.name, 0o4600),
    "chmod": works(os.chmod, scratch.name, 0o640),
    "personality": libc.personality(0x40000) >= 0,
    "namespaces": libc.unshare(0x8000000) == 0,
    "swap": libc.swapoff(b"/no/such") == 0 or ctypes.get_errno() != 1,
}
print("seen", json.dumps(can))
"""
PROTECTIONS = """
ProtectSystem=strict ReadWritePaths=/srv/test ProtectHome=yes PrivateTmp=yes PrivateDevices=yes
PrivateNetwork=yes ProtectClock=yes ProtectControlGroups=yes ProtectHostname=yes
ProtectKernelLogs=yes ProtectKernelModules=yes ProtectKernelTunables=yes LockPersonality=yes
MemoryDenyWriteExecute=yes RestrictNamespaces=yes RestrictRealtime=yes RestrictSUIDSGID=yes
SystemCallFilter=~@swap SystemCallErrorNumber=EPERM SystemCallArchitectures=native
"""
SERVER_PACKAGES = ("e2fsprogs", "certbot", "php-common", "postgresql") if SOAK else ()


@pytest.fixture
def host(box):
    yield box
    box.sh(f"""systemctl stop 'case*.timer'; systemctl reset-failed
        rm -rf {UNITS}/case* /home/marker /var/tmp/marker /dev/marker; systemctl daemon-reload""")


def add_units(host, name, service, timer="OnCalendar=2099-01-01"):
    host.write(f"{UNITS}/{name}.service", service)
    host.write(f"{UNITS}/{name}.timer", f"[Timer]\n{timer}\n")


def seen(lines):
    return [json.loads(line[5:]) for line in lines if line.startswith("seen ")]


def under_both(host, name):
    """What the service's commands print under systemd, and then as an imported task."""
    host.sh(f"systemctl daemon-reload && systemctl start {name}.service")
    output = host.sh(f"cat /srv/test/{name}.out")
    # The importer would name the file to which systemd sent the output.
    host.sh(f"""sed -i /^StandardOutput/d {UNITS}/case*.service && systemctl daemon-reload &&
        ngn import-timer {name} > /etc/ngn.d/imported.yaml""")
    run = host.trigger(name)
    assert run["status"] == "success", (run["detail"], host.logs(run))
    return seen(output.splitlines()), seen(host.logs(run))


def test_commands_cannot_tell_the_difference(host):
    host.write("/srv/test/probe", PROBE, 0o755)
    host.write("/srv/test/variables", "T_BOTH=file\n")
    add_units(host, "case@", SERVICE + "StandardOutput=append:/srv/test/%N.out\n")
    host.write(f"{UNITS}/case@.service.d/more.conf", DROP_IN)
    systemd, ngn = under_both(host, "case@a-b")
    names = ["first", "plain", "three", "expanded", "literal", "post", "last"]
    assert [command["argv"][0] for command in systemd] == names
    systemd[0]["files"] = 300  # under systemd, a command with + has no limits
    assert ngn == systemd

    host.sh("rm /srv/test/probe")
    assert host.trigger("case@a-b")["status"] == "skipped"


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_protections_take_what_systemd_takes(host, user):
    host.write("/srv/test/trials", TRIALS, 0o755)
    network = host.sh("touch /home/marker /var/tmp/marker /dev/marker; readlink /proc/1/ns/net")
    lines = [f"User={user}", f"Environment=HOST_NET={network}", *PROTECTIONS.split()]
    lines += ["Type=oneshot", "ExecStart=/srv/test/trials"]
    lines += ["StandardOutput=append:/srv/test/case.out"]
    add_units(host, "case", "[Service]\n" + "\n".join(lines))
    (systemd,), (ngn,) = under_both(host, "case")
    allowed = {name for name, can in ngn.items() if can}
    assert allowed == {"granted", "chmod"} | ({"admin"} if user == "root" else set())
    assert allowed <= {name for name, can in systemd.items() if can}
    if user == "root":
        (plain,) = seen(host.sh(f"HOST_NET='{network}' /srv/test/trials").splitlines())
        # The container itself may refuse these two.
        assert {name for name, can in plain.items() if not can} <= {"clock", "swap"}


def test_triggers_requirements_and_what_is_lost(host):
    plain = "[Service]\nExecStart=/bin/true\n"
    add_units(host, "case-boot", plain, "OnBootSec=2min")
    add_units(host, "case-every", plain, "OnBootSec=1min\nOnUnitActiveSec=90min")
    add_units(host, "case-rest", plain, "OnActiveSec=1h\nOnUnitInactiveSec=5min")
    add_units(host, "case-locked", plain + "IPAddressDeny=any\n")
    host.write("/srv/test/quoted", """OPTIONS="-p 'top secret'"\n""")
    add_units(
        host, "case-quoted", "[Service]\nEnvironmentFile=/srv/test/quoted\nExecStart=ls $OPTIONS"
    )
    add_units(host, "case-private", plain + "DynamicUser=yes\n")
    add_units(
        host,
        "case-needs",
        "[Unit]\nRequires=dbus.service\nAfter=network-online.target\nOnFailure=x.service\n"
        "[Service]\nExecStart=/bin/cat %d/token\nLoadCredential=token:/etc/hostname\n"
        "MemoryMax=1G\nCPUQuota=50%\nTasksMax=9\nRuntimeMaxSec=1h\nNoNewPrivileges=yes\n",
        "OnCalendar=Mon 9:00\nOnCalendar=monthly\nPersistent=true\nRandomizedDelaySec=600",
    )
    names = "case-boot case-every.timer case-rest case-locked case-private case-needs case-none"
    done = host.run(f"systemctl daemon-reload; ngn import-timer {names}")
    tasks = {task.pop("key"): task for task in yaml.safe_load(done.stdout)}
    assert done.returncode == 1
    assert "case-locked" not in tasks
    assert "case-locked.service:3: IPAddressDeny: not carried over" in done.stderr
    assert "case-locked.timer: not imported: it would lose IPAddressDeny" in done.stderr
    assert "case-none.timer: not imported: there is no case-none.timer" in done.stderr
    assert "IPAddressDeny" in host.sh("ngn import-timer --force case-locked")
    assert host.run("ngn import-timer case-quoted").returncode == 1
    assert "secret" not in host.sh("ngn import-timer --force case-quoted 2>&1")

    assert tasks["case-boot"]["schedule"] == "@reboot"
    assert tasks["case-boot"]["steps"][0]["command"] == ["sleep", "120"]
    assert tasks["case-every"]["every"] == "1h30m"
    assert tasks["case-rest"]["every"] == {"interval": "5m", "from": "end"}
    assert tasks["case-private"]["user"] == "private"
    assert tasks["case-private"]["sandbox"] == {
        "protect": ["files", "home-files", "tmp", "setuid-files"]
    }
    assert "# Not carried over from case-needs.timer: OnFailure" in done.stdout
    assert tasks["case-needs"] == {
        "enabled": False,
        "calendar": ["Mon 9:00", "monthly"],
        "timezone": "local",
        "jitter": "10m",
        "catch_up": "last",
        "overlap": "queue",
        "requires": ["dbus.service"],
        "command": '/bin/cat "${TOKEN_FILE}"',
        "shell": "bash -f",
        "secrets": {"TOKEN_FILE": {"path": "/etc/hostname", "as": "file"}},
        "user": "root",
        "cwd": "/",
        "timeout": "1h",
        "limits": {"memory": "1G", "cpu": "50%", "tasks": 9},
        "allow_setuid": False,
    }


def test_every_timer_of_debian_imports_and_logrotate_rotates(boot, deb, suite):
    server = Service(boot(testbed.Box, suite, [deb, "logrotate", *SERVER_PACKAGES]))
    try:
        server.sh("systemctl start logrotate.timer")
        listing = server.sh("cd /lib/systemd/system && ls *.timer")
        cluster = server.sh("ls /etc/postgresql") + "-main" if SOAK else ""
        timers = listing.replace("@.", f"@{cluster}.").split()
        done = server.run(f"ngn import-timer {' '.join(timers)} > /srv/timers.yaml")
        assert done.returncode == 0, done.stderr
        report = server.ngn("check", "/srv/timers.yaml")
        assert (len(report["tasks"]), report["errors"]) == (len(timers), [])

        server.write("/var/log/app.log", "old\n" * 10)
        server.write("/etc/logrotate.d/app", "/var/log/app.log {\nsize 1\nrotate 1\ncreate\n}\n")
        server.sh("install -m 600 /srv/timers.yaml /etc/ngn.d")
        for key in ("logrotate", "man-db", "dpkg-db-backup", "systemd-tmpfiles-clean"):
            run = server.trigger(key)
            assert run["status"] == "success", (run, server.logs(run))
        assert server.sh("cd /var/log && wc -l < app.log && wc -l < app.log.1") == "0\n10"
        if SOAK:
            server.sh(f"pg_ctlcluster {cluster} start || true")
            for key in ("certbot", "phpsessionclean", f"pg_dump@{cluster}"):
                run = server.trigger(key)
                assert run["status"] == "success", (run, server.logs(run))

        twice = {"key": "logrotate", "timer": "logrotate.timer"}
        assert twice in server.ngn("doctor")["also_in_timers"]
        assert "systemctl disable --now logrotate.timer" in server.run("ngn doctor").stdout
        server.sh("systemctl disable --now logrotate.timer")
        assert twice not in server.ngn("doctor")["also_in_timers"]
    finally:
        server.host.down()
