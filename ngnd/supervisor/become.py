"""Making a new process the job: its user, cgroup, limits, keyring, separation and OOM score."""

from __future__ import annotations

import _thread
import contextlib
import os
import resource
import signal
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ngnd.core.spec import RunSpec
from ngnd.supervisor import oom, secret_files
from ngnd.supervisor.environment import JobEnvironment, SetupError
from ngnd.supervisor.tree import ProcessTree
from ngnd.system import keyring, landlock, libc
from ngnd.system.io_priority import set_io_priority

# With this limit the kernel does not even start a crash handler. With 0 it does, and
# systemd-coredump then copies the process's variables to the journal.
_NO_CRASH_HANDLER_BYTES = 1


class JobIdentity(NamedTuple):
    """What only a job's own process, or the thread that starts it, can take on."""

    ids: tuple[int, int, tuple[int, ...]] | None  # as `Credentials.ids`
    allow_setuid: bool
    separate: bool  # whether it needs a Landlock domain
    umask: int
    hides_core: bool
    open_files: int | None


def identity_of(spec: RunSpec, environment: JobEnvironment) -> JobIdentity:
    return JobIdentity(
        ids=environment.credentials.ids,
        allow_setuid=spec["allow_setuid"],
        separate=_needs_landlock(spec),
        umask=spec["umask"],
        hides_core=_has_private_variables(spec),
        open_files=spec["limits"]["open_files"],
    )


def start_as_job(
    spec: RunSpec, environment: JobEnvironment, tree: ProcessTree, create_process: Callable[[], int]
) -> int:
    """Call `create_process`, which returns a pid, so that the new process is the job.

    The process must wait until this has returned before it runs any of the user's code. The
    supervisor stays as it was, and can go on to start other jobs. Raises SetupError or OSError.
    """
    credentials = environment.credentials
    identity = identity_of(spec, environment)
    needs_mounts = bool(environment.secret_files) and not spec["sandbox"]

    def create() -> int:
        if needs_mounts:
            _mount_secret_files(environment)
        _separate_this_thread(identity)
        with credentials.assume(real_ids=True):
            return create_process()

    # Those changes cannot be undone, but they apply only to the thread that makes them.
    needs_thread = needs_mounts or identity.ids or identity.separate or not identity.allow_setuid
    with _umask(identity.umask), _core_limit(identity):
        pid = _call_in_new_thread(create) if needs_thread else create()
    apply_limits(spec, tree, pid)
    return pid


def take_identity(identity: JobIdentity) -> None:
    """Do in a forked process what `start_as_job`, the launcher and an exec do for a new one."""
    os.setpgid(0, 0)
    os.umask(identity.umask)
    _limit_core(identity)
    _separate_this_thread(identity)
    if identity.ids:
        uid, gid, groups = identity.ids
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        libc.prctl(libc.PR_SET_DUMPABLE, 1)  # or it could not read its own files in /proc
    if identity.open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (identity.open_files, identity.open_files))


def _separate_this_thread(identity: JobIdentity) -> None:
    if identity.ids:
        # Made as root, so that it does not count against the user's small quota of keys.
        keyring.join_new_session_keyring()
    if not identity.allow_setuid:
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    if identity.separate:
        landlock.enter_new_domain()


def apply_limits(spec: RunSpec, tree: ProcessTree, pid: int) -> None:
    """Put a job's process, which must be waiting, in its cgroup and give it its priorities."""
    try:
        tree.add(pid)
        oom.set_score(pid, oom.JOB_SCORE)
        if spec["nice"] is not None:
            os.setpriority(os.PRIO_PROCESS, pid, spec["nice"])
        if (level := spec.get("ionice")) is not None:
            set_io_priority(pid, level)
    except OSError as error:
        os.kill(pid, signal.SIGKILL)
        raise SetupError(f"its limits or `nice` could not be set: {error.strerror}") from None


def _mount_secret_files(environment: JobEnvironment) -> None:
    try:
        secret_files.mount_for_this_thread(environment.secret_files, environment.credentials)
    except OSError as error:
        raise SetupError(f"secrets: the job cannot have its own mounts: {error.strerror}") from None


def _needs_landlock(spec: RunSpec) -> bool:
    if spec["user"] is None or spec["user"] != spec["shared_user"] or not landlock.is_available():
        return False
    # bubblewrap has to mount, and its user namespace hides other processes' memory just as well.
    return not (spec["sandbox"] and landlock.forbids_mounts())


def _call_in_new_thread(function: Callable[[], int]) -> int:
    """Uses `_thread`, since importing `threading` would make every supervisor larger."""
    results: list[int | BaseException] = []
    finished = _thread.allocate_lock()
    finished.acquire()

    def call() -> None:
        try:
            results.append(function())
        except BaseException as error:
            results.append(error)
        finished.release()

    try:
        _thread.start_new_thread(call, ())
    except RuntimeError:
        raise SetupError("no process could be started: a limit on tasks is reached") from None
    finished.acquire()
    if isinstance(results[0], BaseException):
        raise results[0]
    return results[0]


@contextlib.contextmanager
def _umask(mask: int) -> Iterator[None]:
    previous = os.umask(mask)
    try:
        yield
    finally:
        os.umask(previous)


@contextlib.contextmanager
def _core_limit(identity: JobIdentity) -> Iterator[None]:
    previous = resource.getrlimit(resource.RLIMIT_CORE)
    _limit_core(identity)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, previous)


def _limit_core(identity: JobIdentity) -> None:
    """Keep a crash from recording the variables that the history leaves out."""
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    if hard != 0 and identity.hides_core:
        resource.setrlimit(resource.RLIMIT_CORE, (_NO_CRASH_HANDLER_BYTES, hard))


def _has_private_variables(spec: RunSpec) -> bool:
    return (
        bool(spec["secrets"])
        or any(not name.startswith("NGN_") for name in spec["env"])
        or any(required or os.path.isfile(path) for path, required in spec["env_files"])
    )
