"""A 32-bit host, as a Raspberry Pi often is, and PyGObject built by pip. Both take minutes."""

import shutil
import subprocess
import sys

import pytest

from tests.support import SOAK, testbed
from tests.support.images import CHECKOUT
from tests.support.service import Service

pytestmark = pytest.mark.skipif(not SOAK, reason="takes minutes; set NGND_SOAK=1")


def test_the_service_runs_on_a_32_bit_python(boot, deb):
    host = Service(boot(testbed.Box, "bookworm-i386", [deb, "sqlite3"], fresh=True))
    host.reset()
    assert host.sh("python3 -c 'import sys; print(sys.maxsize)'") == str(2**31 - 1)
    host.define("leap", command="true", schedule="0 9 29 2 *", timezone="Europe/Berlin")
    host.define("rare", command="true", every="20000d")
    host.define("slow", command="sleep 60", timeout="1s", limits={"memory": "5G"})
    host.define("patient", command="echo done", timeout="3000d", sandbox="strict")
    host.write("kv.py", 'timing = "@manual"\ndef task(ctx): ctx.kv.set("a", "b"); return 2**40')
    host.define_pulse()

    host.wait_runs("pulse", "status = 'success'", count=2)
    assert host.trigger("slow")["reason"] == "timeout"
    assert host.logs(host.trigger("patient")) == ["done"]
    assert host.trigger("kv")["result"] == str(2**40)
    assert "2040-02-29T09:00:00+01:00" in host.sh("ngn next leap --after 2037-01-01T00:00Z")
    host.sh("ngn pause leap --for 20000d; rm /etc/ngn.d/pulse.yaml; systemctl restart ngnd")
    for command in ("status", "list", "explain leap", "explain rare", "next", "check", "metrics"):
        assert "Traceback" not in host.run(f"ngn {command}").stderr
    assert "Traceback" not in host.sh("journalctl --sync; journalctl -u ngnd")


def test_pip_builds_the_scope_extra_with_the_libraries_that_debian_12_has(tmp_path):
    build_packages = ["gcc", "pkg-config", "python3-dev", "libgirepository1.0-dev", "libcairo2-dev"]
    subprocess.run([CHECKOUT / "packaging/apt-needs", *build_packages], check=True)
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "ngnd", source / "ngnd")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", f"{source}[scope]"], check=True)
    subprocess.run([python, "-c", "import pydbus; from gi.repository import Gio"], check=True)
