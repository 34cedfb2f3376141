"""A throw-away PostgreSQL on loopback, from Debian's binaries.

    with Postgres() as server:
        url = server.database()         # a new, empty one
        server.restart()

`shared()` gives one server for a whole test run, for tests that do not stop it.
"""

import atexit
import functools
import glob
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.support import need, wait_for
from tests.support.ports import reserve_port

PASSWORD = "pw-7c1e-never-shown"


class Postgres:
    """A temporary PostgreSQL server."""

    def __init__(self, *, durable=False, standby_of=None):
        """Unless `durable`, it does not sync: quicker, and still safe from its own crash."""
        found = glob.glob("/usr/lib/postgresql/*/bin/initdb")
        need(found, "PostgreSQL is not installed (apt install postgresql)")
        need(find_spec("psycopg"), "psycopg is not installed")
        self._bin = Path(max(found)).parent
        self._durable = durable
        self._names = itertools.count()
        self._process = None
        # Not pytest's tmp_path: PostgreSQL refuses to run as root, and others cannot enter that.
        self._folder = Path(tempfile.mkdtemp(prefix="ngnd-postgres-"))
        self._as_owner = {"cwd": self._folder}
        if os.geteuid() == 0:
            owner = pwd.getpwnam("nobody")
            os.chown(self._folder, owner.pw_uid, owner.pw_gid)
            self._as_owner |= {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []}
        self.port = reserve_port()
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        options = "-D data -U ngn --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        command = [self._bin / "initdb", *options.split()]
        if standby_of:
            options = "-D data --write-recovery-conf --checkpoint fast --no-sync --dbname"
            command = [self._bin / "pg_basebackup", *options.split(), standby_of.url()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as_owner)
        self.start()

    def synchronous_standby(self):
        """A new server, for which each commit of this one waits."""
        standby = Postgres(durable=self._durable, standby_of=self)
        query(self.url(), "ALTER SYSTEM SET synchronous_standby_names = '*'")
        query(self.url(), "SELECT pg_reload_conf()")
        is_ready = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        wait_for(lambda: query(self.url(), is_ready), "the standby to catch up", 60)
        return standby

    def promote(self):
        assert query(self.url(), "SELECT pg_promote()") == [(True,)]

    def url(self, database="postgres"):
        return f"postgresql://ngn:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def database(self):
        """The URL of a new, empty database."""
        name = f"test{next(self._names)}"
        query(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories="
        options += " -c shared_buffers=32MB -c dynamic_shared_memory_type=mmap"
        options += "" if self._durable else " -c fsync=off"
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                [self._bin / "postgres", *options.split()], stdout=log, stderr=log, **self._as_owner
            )
        wait_for(self._answers, "PostgreSQL to answer", 60)

    def _answers(self):
        import psycopg

        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            return query(self.url(), "SELECT 1")
        except psycopg.OperationalError:
            return False

    def stop(self, *, crash=False):
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def close(self):
        self.stop(crash=True)
        shutil.rmtree(self._folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def query(url, sql, params=None):
    """Run and commit one statement, and return its rows as tuples."""
    import psycopg

    with psycopg.connect(url, autocommit=True, connect_timeout=30) as connection:
        cursor = connection.execute(sql, params)
        return cursor.fetchall() if cursor.description else []


@functools.cache
def shared():
    server = Postgres()
    atexit.register(server.close)
    return server
