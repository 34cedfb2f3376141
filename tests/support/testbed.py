"""Throw-away Debian hosts with a real systemd as PID 1. Run: python -m tests.support.testbed

    up NAME [--vm] [--suite trixie] [--fresh] [--with PKG|FILE.deb ...]
    sh NAME 'systemctl status ngnd' [--online]
    put NAME LOCAL_PATH REMOTE_FOLDER
    apt NAME PKG|FILE.deb ...       (box only)
    push NAME                       (the work tree's code and units, over an installed ngnd)
    down NAME

box (default)  A systemd-nspawn container. Native speed, boots in seconds, loopback only. It
               shares this machine's clock and memory, and has only its cgroup v2 controllers.
vm             QEMU under software emulation. Every controller and its own clock, but about 25
               times slower: for limits, clock steps and power cuts, never for timing.

Hosts come with ngnd's dependencies, but not ngnd. A --fresh box has systemd and nothing more.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import images, wait_for
from tests.support.images import CHECKOUT, HOME
from tests.support.ports import reserve_port

TOOLS = ("mmdebstrap", "systemd-nspawn", "nsenter", "qemu-system-x86_64", "mke2fs", "ssh")

# nspawn wants a pure cgroup v2 tree and its own /run; both exist only in this mount namespace.
# By default it filters out keyrings and Landlock, which a real host has.
BOOT_BOX = """
mount --make-rprivate /
umount -l /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /run
mount -t overlay none -o lowerdir="$1",upperdir="$2/upper",workdir="$2/scratch" "$2/root"
exec systemd-nspawn -q --register=no --keep-unit --private-network --console=read-only \
    --system-call-filter='keyctl add_key landlock_create_ruleset landlock_add_rule' \
    --system-call-filter=landlock_restrict_self \
    --link-journal=no --timezone=off -D "$2/root" --boot
"""

PUSH = """
cd "$(python3 -c 'import ngnd; print(ngnd.__path__[0])')/.." &&
rm -rf ngnd && mv /var/tmp/push/ngnd . &&
python3 -m compileall -q ngnd; cd /var/tmp/push/units &&
cp ngnd.service ngn.slice /usr/lib/systemd/system && cp ngnd@.service /usr/lib/systemd/user &&
systemctl daemon-reload && systemctl restart ngnd
"""


def obstacle():
    """Why this machine cannot boot hosts, or None."""
    if os.geteuid() != 0:
        return "booting test hosts takes root"
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"booting test hosts takes {', '.join(missing)}; tests/run installs them"
    if not os.access(_cgroup_tree() or "", os.W_OK):
        return "booting test hosts takes a writable cgroup v2 tree"
    HOME.mkdir(parents=True, exist_ok=True)
    trial = """mount -t tmpfs none /mnt && mkdir /mnt/root && trial=$(mktemp -d -p "$0") &&
        trap 'umount -q /mnt/root; rm -r "$trial"' EXIT && cd "$trial" && mkdir a b c &&
        mount -t overlay none -o lowerdir=a,upperdir=b,workdir=c /mnt/root"""
    done = subprocess.run(["unshare", "-mnpCf", "sh", "-c", trial, HOME], capture_output=True)
    if done.returncode:
        said = done.stderr.decode().partition("\n")[0].rstrip(".")
        return f"booting test hosts takes namespaces and overlayfs ({said})"
    return None


class Host:
    """A guest. All that is known of it is on disk, so any process can take it up by name."""

    def __init__(self, name):
        self.name = name
        self.folder = HOME / "hosts" / name
        self.cgroup = _cgroup_tree() / f"ngnd-testbed-{name}"

    def up(self, suite="bookworm", extra=(), fresh=False):
        if self._members():
            raise RuntimeError(f"{self.name} is already up")
        self.down()
        self.folder.mkdir(parents=True)
        try:
            self._first_boot(suite, extra, fresh)
        except BaseException:
            self._kill()
            raise
        return self

    def down(self):
        self._kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, script, stdin="", timeout=600, **how):
        return subprocess.run(
            self.argv(script, **how),
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )

    def sh(self, script, stdin="", **how):
        """The output of a script that must succeed."""
        done = self.run(script, stdin, **how)
        assert done.returncode == 0, f"{script}\nexit {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def put(self, source, folder):
        pack = ["tar", "-C", source.parent, "--owner=0", "--group=0", "--exclude=__pycache__"]
        archive = subprocess.check_output([*pack, "-c", source.name])
        unpack = f"mkdir -p {shlex.quote(folder)} && tar -x -C {shlex.quote(folder)}"
        subprocess.run(self.argv(unpack), input=archive, check=True)

    def push(self):
        self.put(CHECKOUT / "ngnd", "/var/tmp/push")
        self.put(CHECKOUT / "units", "/var/tmp/push")
        self.sh(PUSH)

    def _wait_for_boot(self):
        def booted():
            return self.run("systemctl is-system-running").stdout.strip() in ("running", "degraded")

        wait_for(booted, f"{self.name} to boot (see {self.folder}/console.log)", seconds=600)

    def _launch(self, argv):
        self.cgroup.mkdir()
        with (self.folder / "console.log").open("a") as log:
            # setsid forks, so the guest is no child of ours and outlives a command line.
            command = _inside(self.cgroup, ["setsid", "--fork", *argv])
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)

    def _members(self, part=""):
        pids = []
        with contextlib.suppress(OSError):
            for procs in (self.cgroup / part).rglob("cgroup.procs"):
                pids += map(int, procs.read_text().split())
        return pids

    def _kill(self):
        if not self.cgroup.exists():
            return
        (self.cgroup / "cgroup.kill").write_text("1")
        events = self.cgroup / "cgroup.events"
        wait_for(lambda: "populated 0" in events.read_text(), f"{self.name} to stop", seconds=120)
        for folder, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(folder)


class Box(Host):
    """A test host that is a container."""

    def argv(self, script, online=False):
        """The command that runs `script` in the guest; `online` lends it this machine's network."""
        spaces = ["-m", "-p", "-u", "-i", "-C"] if online else ["-a"]
        env = [f"{key}={value}" for key, value in images.guest_env(online).items()]
        init = (self.folder / "init.pid").read_text()
        enter = ["nsenter", "-t", init, *spaces, "env", "-i", *env, "sh", "-c", script]
        return _inside(self.cgroup / "payload/init.scope", enter)

    def apt(self, packages):
        script = images.install_script(packages, lambda deb: self.put(deb, "/var/tmp"))
        return self.sh(script, online=True)

    def reboot(self):
        self.run("systemctl poweroff")
        wait_for(lambda: not self._members(), f"{self.name} to shut down", seconds=300)
        self._kill()
        self._power_on()

    def _first_boot(self, suite, extra, fresh):
        image = images.fresh(suite) if fresh else images.stocked(suite)
        (self.folder / "image").symlink_to(image)
        for part in ("upper", "scratch", "root"):
            (self.folder / part).mkdir()
        self._power_on()
        if extra:
            self.apt(extra)

    def _power_on(self):
        image = (self.folder / "image").readlink()
        spaces = ["--cgroup", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._launch(["unshare", *spaces, "sh", "-ec", BOOT_BOX, "-", image, self.folder])
        what = f"systemd to start (see {self.folder}/console.log)"
        wait_for(lambda: self._members("payload/init.scope"), what, seconds=120)
        (self.folder / "init.pid").write_text(str(self._members("payload/init.scope")[0]))
        self._wait_for_boot()


class Vm(Host):
    """A test host that is a virtual machine, reached over SSH."""

    def argv(self, script):
        port = json.loads((self.folder / "vm.json").read_text())["port"]
        # One shared connection: under emulation, each key exchange takes a second or more.
        options = """StrictHostKeyChecking=no UserKnownHostsFile=/dev/null LogLevel=QUIET
            BatchMode=yes ConnectTimeout=20 ControlMaster=auto ControlPersist=600"""
        flags = [f"-o{option}" for option in options.split()]
        link = ["-i", self.folder / "key", "-S", self.folder / "link", "-p", str(port)]
        return ["ssh", "-F", "none", *link, *flags, "root@127.0.0.1", script]

    def reboot(self, *, until_booted=True):
        """Without `until_booted`, it returns while units may still be starting."""
        boot_id = "cat /proc/sys/kernel/random/boot_id"
        before = self.sh(boot_id)
        self.run("systemctl reboot")
        self._hang_up()
        wait_for(lambda: self._once(boot_id) not in ("", before), "the next boot", seconds=600)
        if until_booted:
            self._wait_for_boot()

    def cut_power(self):
        """Lose whatever the guest has not written to its disk, and boot from that disk again."""
        self._kill()
        self._hang_up()
        self._power_on()

    def _once(self, script):
        """Ask on a connection of its own, which cannot be left hanging by a shutdown."""
        argv = self.argv(script)
        argv[argv.index("-S") + 1] = "none"
        with contextlib.suppress(subprocess.TimeoutExpired):
            return subprocess.run(argv, capture_output=True, text=True, timeout=30).stdout.strip()
        return ""

    def _hang_up(self):
        subprocess.run(["ssh", "-S", self.folder / "link", "-O", "exit", "-q", "guest"])

    def _first_boot(self, suite, extra, fresh):
        if fresh:
            raise RuntimeError("only a box can be fresh")
        image, root, key = images.bootable(suite), self.folder / "root", self.folder / "key"
        subprocess.run(["cp", "-a", image, root], check=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (root / "root/.ssh").mkdir(exist_ok=True)
        shutil.copy(f"{key}.pub", root / "root/.ssh/authorized_keys")
        if extra:
            images.install(root, extra)
        disk = ["mke2fs", "-q", "-t", "ext4", "-d", root, self.folder / "disk.raw", "3G"]
        subprocess.run(disk, stdout=subprocess.DEVNULL, check=True)
        shutil.rmtree(root)
        port = reserve_port()
        (self.folder / "vm.json").write_text(json.dumps({"port": port, "image": str(image)}))
        self._power_on()

    def _power_on(self):
        vm = json.loads((self.folder / "vm.json").read_text())
        # tcg, not kvm: /dev/kvm opens on nested machines where a stock guest then never boots.
        qemu = f"""qemu-system-x86_64 -accel tcg -cpu qemu64 -smp 2 -m 1024 -nodefaults
            -display none -serial stdio -kernel {vm["image"]}/vmlinuz
            -initrd {vm["image"]}/initrd.img
            -append 'root=/dev/vda rw console=ttyS0 quiet mitigations=off fsck.mode=skip'
            -drive file={self.folder}/disk.raw,format=raw,if=virtio,cache=unsafe
            -device virtio-rng-pci -device virtio-net-pci,netdev=n,romfile=
            -netdev user,id=n,restrict=on,hostfwd=tcp:127.0.0.1:{vm["port"]}-:22"""
        self._launch(shlex.split(qemu))
        self._wait_for_boot()


def find(name):
    return Vm(name) if (HOME / "hosts" / name / "vm.json").exists() else Box(name)


def _inside(cgroup, argv):
    return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup, *argv]


def _cgroup_tree():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    return next((Path(mount[1]) for mount in mounts if mount[2] == "cgroup2"), None)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("verb", choices=["up", "sh", "put", "apt", "push", "down"])
    parser.add_argument("name")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--vm", action="store_true")
    parser.add_argument("--fresh", action="store_true")
    parser.add_argument("--online", action="store_true", help="for sh, in a box")
    parser.add_argument("--suite", default="bookworm")
    parser.add_argument("--with", dest="extra", nargs="+", default=[])
    args = parser.parse_intermixed_args()
    if why := obstacle():
        return why
    host = Vm(args.name) if args.vm else find(args.name)
    if args.verb not in ("up", "down") and not host.folder.exists():
        return f"no host named {args.name} is up"
    match args.verb:
        case "up":
            host.up(args.suite, args.extra, args.fresh)
        case "sh":
            how = {"online": True} if args.online else {}
            return subprocess.call(host.argv(" ".join(args.words), **how))
        case "put":
            host.put(Path(args.words[0]).resolve(), args.words[1])
        case "apt":
            print(host.apt(args.words))
        case "push":
            host.push()
        case "down":
            host.down()
    return 0


if __name__ == "__main__":
    sys.exit(main())
