"""Debian root file systems for the test hosts, built once and cached by what is in them."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
HOME = Path(os.environ.get("NGND_TESTBED", "/var/cache/ngnd-testbed"))

FRESH = ("systemd", "systemd-sysv")
FOR_TESTS = (
    "cron",
    "curl",
    "dbus-user-session",
    "libpam-systemd",
    "man-db",
    "procps",
    "sqlite3",
    "sudo",
)
FOR_VM = ("linux-image-cloud-amd64", "openssh-server", "udev")

VM_SETUP = r"""
printf '[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\n' > /etc/systemd/network/qemu.network
printf 'UsePAM no\nKexAlgorithms curve25519-sha256\n' > /etc/ssh/sshd_config.d/quick.conf
systemctl -q enable systemd-networkd
# A step of the clock would set these off, and they are slow under emulation.
systemctl -q mask systemd-networkd-wait-online.service apt-daily.timer apt-daily-upgrade.timer \
    cron.service dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap.service \
    fstrim.timer man-db.timer
"""


def fresh(suite):
    """`suite` may name another architecture that this machine can run, as in bookworm-i386."""
    release, _, architecture = suite.partition("-")

    def build(root):
        options = ["--quiet", "--variant=minbase", "--dpkgopt=force-unsafe-io"]
        if architecture:
            options += [f"--architectures={architecture}", "--skip=check/qemu"]
        include = f"--include={','.join(FRESH)}"
        subprocess.run(["mmdebstrap", *options, include, release, root], check=True)
        (root / "etc/hosts").write_text("127.0.0.1 localhost testbed\n")
        (root / "etc/hostname").write_text("testbed\n")

    return cached(suite, "fresh", FRESH, build)


def stocked(suite):
    """With all that ngnd's package depends on, and what the tests use."""
    packages = (*_dependencies(), *FOR_TESTS)
    setup = "echo 'set man-db/auto-update false' | debconf-communicate"
    return _layer(suite, "stocked", fresh(suite), packages, setup)


def bootable(suite):
    return _layer(suite, "bootable", stocked(suite), FOR_VM, VM_SETUP)


def guest_env(online):
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LANG": "C.UTF-8"}
    proxies = {key: value for key, value in os.environ.items() if key.lower().endswith("_proxy")}
    return env | proxies if online else env


def install_script(packages, copy_in):
    names = []
    for package in map(str, packages):
        if package.endswith(".deb"):
            copy_in(Path(package).resolve())
            package = f"/var/tmp/{Path(package).name}"
        names.append(package)
    install = f"apt-get -qq install -y --reinstall --no-install-recommends {shlex.join(names)}"
    # With the dependencies in place, there is no need to fetch the lists.
    return f"""export DEBIAN_FRONTEND=noninteractive
        {install} --simulate --no-download >/dev/null 2>&1 || apt-get -qq update; {install}"""


def install(root, packages):
    _chroot(root, install_script(packages, lambda deb: shutil.copy(deb, root / "var/tmp")))


def _dependencies():
    control = (CHECKOUT / "packaging/debian/control").read_text()
    depends = re.search(r"^Depends:\n((?: .*\n)+)", control, re.MULTILINE)
    return re.findall(r"^ ([a-z][\w.+-]*)", depends[1], re.MULTILINE)


def _chroot(root, script):
    command = ["unshare", "--pid", "--fork", f"--root={root}", "--mount-proc", "sh", "-ec", script]
    done = subprocess.run(command, env=guest_env(online=True), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _layer(suite, kind, below, packages, setup):
    def build(root):
        subprocess.run(["cp", "-a", below, root], check=True)
        _chroot(root, "apt-get -qq update")
        install(root, packages)
        _chroot(root, f"{setup}\napt-get clean\nrm -rf /var/lib/apt/lists/*")

    return cached(suite, kind, (below.name, *packages, setup), build)


def cached(suite, kind, contents, build):
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()[:10]
    image = HOME / "images" / f"{suite}-{kind}-{digest}"
    image.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{image}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            partial = Path(f"{image}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            build(partial)
            partial.rename(image)
    return image
