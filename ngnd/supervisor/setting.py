"""A job's setting: its user, folders, variables and secrets. Paths are used as that user."""

from __future__ import annotations

import contextlib
import io
import os
import stat

from ngnd.core.spec import Spec
from ngnd.system import credentials
from ngnd.system.trust import only_root_can_change

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_FILE = 1 << 20
MAX_SECRET = 64 << 10  # a variable cannot be much longer


class SetupError(Exception):
    """Why the job cannot start."""


class Setting:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        try:
            self.account = credentials.account(spec["user"], spec["group"])
        except LookupError as error:
            raise SetupError(str(error)) from None
        self.data_folder = self._make_data_folder()
        self.cwd = self._enter_cwd()
        self.secrets = {name: self._secret(name, path) for name, path in spec["secrets"].items()}
        self.env = self._environment()

    def _make_data_folder(self) -> str:
        spec, account = self._spec, self.account
        folder, sandbox = spec["data_folder"], spec["sandbox"]
        wanted = spec["brief"] is not None or (sandbox is not None and sandbox["strict"])
        if spec["data_root"]:
            own = os.path.join(spec["data_root"], account.name)
            folder = os.path.normpath(os.path.join(own, folder))
            if (wanted or own == account.home) and not os.path.exists(own):
                # Made aside, so that a second run never finds it before it has its owner.
                draft = os.path.join(spec["data_root"], f".{os.getpid()}")
                os.makedirs(draft, 0o700, exist_ok=True)
                os.chown(draft, account.uid, account.gid)
                try:
                    os.rename(draft, own)
                except OSError:
                    os.rmdir(draft)
        if wanted:
            with account.acting():
                os.makedirs(folder, exist_ok=True)
        return folder

    def _enter_cwd(self) -> str:
        cwd, sandbox = self._spec["cwd"], self._spec["sandbox"]
        with self.account.acting():
            if cwd is None:
                with contextlib.suppress(OSError):  # the zygote's own is /
                    os.chdir(
                        self.data_folder if sandbox and sandbox["strict"] else self.account.home
                    )
            else:
                try:
                    os.chdir(cwd)
                except OSError as error:
                    raise SetupError(f"cwd: {cwd}: {error.strerror}") from None
        return os.getcwd()

    def _environment(self) -> dict[str, str]:
        spec, account = self._spec, self.account
        env = {"PATH": PATH, "LANG": os.environ.get("LANG", "C.UTF-8")}
        own = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
        callers = (spec["callers_env"] or dict(os.environ)) if spec["inherit_env"] else None
        if callers is None:
            env |= own
        elif account.uid == os.getuid():
            env |= own | callers
        else:
            env |= callers | own
        for path, needed in spec["env_files"]:
            # A folder called .env is a virtualenv.
            if needed or (os.path.lexists(path) and not os.path.isdir(path)):
                env |= self._variables(path)
        return env | spec["env"] | self.secrets

    def _variables(self, path: str) -> dict[str, str]:
        from dotenv.parser import parse_stream

        try:
            text = self._read("env_file", path, MAX_FILE).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise SetupError(f"env_file: {path} is not UTF-8; save it as UTF-8") from None
        variables = {}
        for entry in parse_stream(io.StringIO(text, newline=None)):
            name, value, written = entry.key, entry.value, entry.original.string
            if name is None and not entry.error:
                continue
            if (
                not (name and name.isascii() and name.isidentifier())
                or value is None
                or "\0" in value
            ):
                blank = written[: len(written) - len(written.lstrip())].count("\n")
                line = entry.original.line + blank
                raise SetupError(f"env_file: {path}:{line}: write NAME=value, and close each quote")
            variables[name] = value
        return variables

    def _secret(self, name: str, path: str) -> str:
        data = self._read(f"secrets: {name}", path, MAX_SECRET)
        if b"\0" in data:
            raise SetupError(f"secrets: {name}: {path} has a NUL byte, which no variable can hold")
        return data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")

    def _read(self, field: str, path: str, limit: int) -> bytes:
        try:
            try:
                with self.account.acting():
                    return _read_file(path, limit)
            except PermissionError:
                # Root's own definition may name a file of root's, if nobody else can swap it.
                if not self._spec["trusted"] or os.getuid() != 0:
                    raise
                if reason := only_root_can_change(path):
                    raise OSError(0, f"{self.account.name} may not read it, and {reason}") from None
                return _read_file(path, limit)
        except OSError as error:
            raise SetupError(f"{field}: {path}: {error.strerror}") from None


def _read_file(path: str, limit: int) -> bytes:
    with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(0, "not a regular file")
        if len(data := file.read(limit + 1)) > limit:
            raise OSError(0, f"larger than {limit >> 10} KiB")
        return data
