"""Finding this host's crontabs, and what else cron takes from it."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from ngnd.core.cron import check_zone
from ngnd.core.crontab import Job, Remark, read_crontab
from ngnd.core.crontab_tasks import Account
from ngnd.core.problem import InvalidError, RefusedError

SYSTEM, DROP_INS, SPOOL = "/etc/crontab", "/etc/cron.d", "/var/spool/cron/crontabs"
DAEMONS = ("/usr/sbin/cron", "/usr/sbin/crond")
PAM_FILES = ("/etc/environment", "/etc/default/locale")
PAM_SESSION, LOGIN_DEFS = "/etc/pam.d/common-session-noninteractive", "/etc/login.defs"
MAX_SIZE = 4 << 20


class Crontab(NamedTuple):
    name: str
    text: str
    user: str | None  # None for a system crontab
    public: bool  # anyone may read it

    def read(self) -> Iterator[Job | Remark]:
        return read_crontab(self.text, self.name, self.user)


def caller() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise RefusedError("your account has no name; give --user or --system") from None


def from_stream(stream: BinaryIO, name: str, user: str | None, public: bool = False) -> Crontab:
    data = stream.read(MAX_SIZE + 1)
    if len(data) > MAX_SIZE:
        raise RefusedError(f"{name} is over {MAX_SIZE >> 20}M, which is no crontab")
    return Crontab(name, _text(data), user, public)


def from_file(path: str, user: str | None) -> Crontab:
    with open(path, "rb") as file:
        return from_stream(file, path, user, bool(os.fstat(file.fileno()).st_mode & 0o004))


def of_user(user: str) -> Crontab:
    """By crontab(1), as only root may look into the spool."""
    if not (program := shutil.which("crontab")):
        if not os.path.isdir(os.path.dirname(SPOOL)):
            raise RefusedError("cron is not installed here; name a FILE, or pipe a crontab in")
        return from_file(os.path.join(SPOOL, user), user)
    whose = [] if user == caller() else ["-u", user]
    done = subprocess.run([program, *whose, "-l"], capture_output=True, check=False)
    if done.returncode:
        raise RefusedError(_text(done.stderr).strip() or f"cannot list the crontab of {user}")
    return Crontab(f"crontab of {user}", _text(done.stdout), user, public=False)


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig", "surrogateescape")


def system_files() -> list[str]:
    names = sorted(os.listdir(DROP_INS)) if os.path.isdir(DROP_INS) else []
    paths = [SYSTEM, *(os.path.join(DROP_INS, name) for name in names)]
    return [path for path in paths if os.path.isfile(path) and not passed_over(path)]


def installed() -> Iterator[Crontab]:
    """Every crontab that cron reads and the caller may."""
    owners = []
    with contextlib.suppress(OSError):
        owners = sorted(os.listdir(SPOOL))
    paths = [*system_files(), *(os.path.join(SPOOL, owner) for owner in owners)]
    for path in paths:
        with contextlib.suppress(OSError, RefusedError):
            yield from_file(path, spool_owner(path))
    if not owners:
        with contextlib.suppress(OSError, RefusedError):
            yield of_user(caller())


def is_system(path: str) -> bool:
    path = os.path.abspath(path)
    return path == SYSTEM or os.path.dirname(path) == DROP_INS


def spool_owner(path: str) -> str | None:
    folder, name = os.path.split(os.path.abspath(path))
    return name if folder == SPOOL else None


def passed_over(path: str) -> bool:
    """Cron does not read backup.dpkg-old, nor any other drop-in with a dot in its name."""
    return is_system(path) and not re.fullmatch("[A-Za-z0-9_-]+", os.path.basename(path))


def timezone() -> str:
    """The host's, which is cron's; the caller's TZ is not."""
    if not os.path.exists("/etc/localtime"):
        return "UTC"
    with contextlib.suppress(OSError, InvalidError):
        return check_zone(os.readlink("/etc/localtime").rpartition("zoneinfo/")[2])
    with contextlib.suppress(OSError, ValueError), open("/etc/timezone") as file:
        return check_zone(file.readline().strip())
    raise RefusedError("cannot tell this host's time zone; give --timezone")


def pam_variables() -> dict[str, str]:
    from dotenv import dotenv_values

    files = (dotenv_values(path, interpolate=False) for path in PAM_FILES)
    return {name: value for file in files for name, value in file.items() if value is not None}


def accounts(users: Iterable[str]) -> dict[str, Account]:
    umask, for_own_groups = _pam_umask()
    found = {}
    for name in set(users):
        with contextlib.suppress(KeyError):
            user = pwd.getpwnam(name)
            found[name] = Account(user.pw_dir if os.path.isdir(user.pw_dir) else None, umask)
            if for_own_groups and user.pw_uid and grp.getgrgid(user.pw_gid).gr_name == name:
                found[name] = found[name]._replace(umask=umask & 0o707 | umask >> 3 & 0o070)
    return found


def _pam_umask() -> tuple[int, bool]:
    """The mask, and whether a group of the user's own gets the user's rights, as on Debian 13."""
    options = _configured(PAM_SESSION, r"session\s.*pam_umask\.so(.*)")
    if options is None:
        return 0o022, False
    given = re.search(r"umask=([0-7]+)", options)
    mask = given[1] if given else _configured(LOGIN_DEFS, r"UMASK\s+([0-7]+)")
    groups = "usergroups" in options or _configured(LOGIN_DEFS, r"USERGROUPS_ENAB\s+(yes)")
    return int(mask or "22", 8), bool(groups) and "nousergroups" not in options


def _configured(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if found := re.search(f"(?m)^{pattern}", _text(file.read())):
            return found[1]
    return None
