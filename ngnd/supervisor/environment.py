"""What a job runs with: its user, folders, variables and secrets."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping

from ngnd.core.env_file import MAX_ENV_FILE_BYTES, EnvFileError, is_dotenv, parse_env_file
from ngnd.core.spec import RunSpec
from ngnd.supervisor import secret_files
from ngnd.system.credentials import Credentials, find_credentials
from ngnd.system.private_accounts import is_private_account, make_if_private
from ngnd.system.programs import DEFAULT_PATH
from ngnd.system.trust import only_root_can_change

_MAX_SECRET_BYTES = 64 << 10  # a variable cannot be much longer


class SetupError(Exception):
    """Why the job cannot start."""


class _MissingFileError(SetupError):
    """A file that the job needs does not exist."""


class JobEnvironment:
    """Resolves a spec's user, folders, variables and secrets, and changes to its `cwd`.

    Paths are accessed with the rights of the job's user. Raises SetupError or OSError.
    """

    def __init__(self, spec: RunSpec, outputs: Mapping[str, str]) -> None:
        """`outputs` are those of the run's earlier steps."""
        self._spec = spec
        self._strict_sandbox = spec["sandbox"] is not None and spec["sandbox"]["strict"]
        try:
            self.credentials = _credentials_of(spec)
        except LookupError as error:
            raise SetupError(str(error)) from None
        self.data_folder = self._make_data_folder()
        self.cwd = self._enter_cwd()
        self.secrets: dict[str, str] = {}  # the values to mask
        self.secret_files: dict[str, bytes] = {}  # by the path at which the job finds each
        self.variables = self._build_variables(outputs) | self._read_secrets()

    def _read_secrets(self) -> dict[str, str]:
        """Returns their variables."""
        spec, variables = self._spec, {}
        for name, path in spec["secrets"].items():
            data = _read_secret(spec, self.credentials, name, path)
            variables[name] = self.secrets[name] = _as_text(data)
            if name in spec.get("file_secrets", ()):
                variables[name] = os.path.join(secret_files.prepare_folder(spec), name)
                self.secret_files[variables[name]] = data
            elif b"\0" in data:
                fault = f"{path} has a NUL byte, which no variable can hold; use `as: file`"
                raise SetupError(f"secrets: {name}: {fault}")
        return variables

    def _make_data_folder(self) -> str:
        spec, user = self._spec, self.credentials
        folder = spec["data_folder"]
        needed = spec["brief"] is not None or self._strict_sandbox
        if spec["data_root"]:
            user_folder = os.path.join(spec["data_root"], user.name)
            if is_private_account(user.name):  # its one task keeps its data if its file moves
                folder = "."
            folder = os.path.normpath(os.path.join(user_folder, folder))
            if (needed or user_folder == user.home) and not os.path.exists(user_folder):
                self._make_user_folder(spec["data_root"], user_folder)
        if needed:
            with user.assume():
                os.makedirs(folder, exist_ok=True)
        return folder

    def _make_user_folder(self, data_root: str, path: str) -> None:
        """Made under a temporary name, so that another run never finds it with the wrong owner."""
        temporary = os.path.join(data_root, f".{os.getpid()}")
        os.makedirs(temporary, 0o700, exist_ok=True)
        os.chown(temporary, self.credentials.uid, self.credentials.gid)
        try:
            os.rename(temporary, path)
        except OSError:  # another run has made it meanwhile
            os.rmdir(temporary)

    def _enter_cwd(self) -> str:
        cwd = self._spec["cwd"]
        os.chdir("/")  # out of an earlier step's
        with self.credentials.assume():
            if cwd is None:
                with contextlib.suppress(OSError):  # on failure the job runs in /
                    os.chdir(self.data_folder if self._strict_sandbox else self.credentials.home)
            else:
                try:
                    os.chdir(cwd)
                except OSError as error:
                    raise SetupError(f"cwd: {cwd}: {error.strerror}") from None
        return os.getcwd()

    def _build_variables(self, outputs: Mapping[str, str]) -> dict[str, str]:
        spec, user = self._spec, self.credentials
        env = {"PATH": DEFAULT_PATH, "LANG": os.environ.get("LANG", "C.UTF-8")}
        login = {"HOME": user.home, "USER": user.name, "LOGNAME": user.name}
        inherited = (spec["callers_env"] or dict(os.environ)) if spec["inherit_env"] else {}
        if user.uid == os.getuid():
            env |= login | inherited
        else:  # the inherited HOME and USER are another user's
            env |= inherited | login
        for path, required in spec["env_files"]:
            if required:
                variables = self._read_env_file(path)
                if clashes := variables.keys() & outputs.keys():
                    name = min(clashes)
                    raise SetupError(f"env_file: {path} sets {name}, which is a step's output too")
                env |= variables
            elif os.path.lexists(path) and not os.path.isdir(path):  # a folder is a virtualenv
                # As with dotenv's own tools, a `.env` only fills in what the caller has not set.
                variables = self._read_env_file(path)
                env |= {name: variables[name] for name in variables if name not in inherited}
        if (folder := spec.get("python_folder")) and folder not in env["PATH"].split(":"):
            env["PATH"] = f"{folder}:{env['PATH']}"
        return {**env, **spec["env"], **outputs}

    def _read_env_file(self, path: str) -> dict[str, str]:
        try:
            data = _read_as_user(self._spec, self.credentials, "env_file", path, MAX_ENV_FILE_BYTES)
        except _MissingFileError:
            if path in self._spec.get("optional_env_files", ()):
                return {}
            raise
        dotenv = is_dotenv(path, in_project=self._spec["inherit_env"])
        try:
            return parse_env_file(data, path, dotenv=dotenv)
        except EnvFileError as error:
            raise SetupError(f"env_file: {error}") from None


def _credentials_of(spec: RunSpec) -> Credentials:
    if spec["data_root"]:  # only the service has one
        make_if_private(spec["user"])
    return find_credentials(spec["user"], spec["group"])


def readable_secrets(spec: RunSpec) -> Iterator[str]:
    """The values of those secrets that can be read now. An earlier step may yet write others."""
    for name, path in spec["secrets"].items():
        with contextlib.suppress(SetupError, LookupError, OSError):
            yield _as_text(_read_secret(spec, _credentials_of(spec), name, path))


def _read_secret(spec: RunSpec, user: Credentials, name: str, path: str) -> bytes:
    return _read_as_user(spec, user, f"secrets: {name}", path, _MAX_SECRET_BYTES)


def _as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def _read_as_user(spec: RunSpec, user: Credentials, field: str, path: str, max_bytes: int) -> bytes:
    try:
        try:
            with user.assume():
                return _read_file(path, max_bytes)
        except PermissionError:
            # Root's own definition may name a file of root's, if nobody else can swap it.
            if not spec["trusted"] or os.getuid() != 0:
                raise
            if reason := only_root_can_change(path):
                raise OSError(0, f"{user.name} may not read it, and {reason}") from None
            return _read_file(path, max_bytes)
    except OSError as error:
        kind = _MissingFileError if isinstance(error, FileNotFoundError) else SetupError
        raise kind(f"{field}: {path}: {error.strerror}") from None


def _read_file(path: str, max_bytes: int) -> bytes:
    # Opened without blocking, in case it is a FIFO.
    with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(0, "not a regular file")
        if len(data := file.read(max_bytes + 1)) > max_bytes:
            raise OSError(0, f"larger than {max_bytes >> 10} KiB")
        return data
