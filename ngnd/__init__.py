"""ngnd, a systemd-native job scheduler. For these names, see ngn-embedding(7) and ngn-tasks(7)."""

# Every supervisor and job imports this file, so each name is loaded only when it is asked for.

__version__ = "0.2.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ngnd.core.problem import InvalidError as InvalidError
    from ngnd.core.problem import RefusedError as RefusedError
    from ngnd.embed.background import BackgroundSchedule as BackgroundSchedule
    from ngnd.embed.fields import TaskFields as TaskFields
    from ngnd.embed.hooks import Hook as Hook
    from ngnd.embed.hooks import LoggerHook as LoggerHook
    from ngnd.embed.schedule import Schedule as Schedule
    from ngnd.embed.schedule import ScheduleRunner as ScheduleRunner
    from ngnd.embed.types import CascadePolicy as CascadePolicy
    from ngnd.embed.types import Coordinator as Coordinator
    from ngnd.embed.types import Parser as Parser
    from ngnd.embed.types import ScheduleStatus as ScheduleStatus
    from ngnd.embed.types import Source as Source
    from ngnd.embed.types import TaskDefinition as TaskDefinition
    from ngnd.embed.types import TaskEvent as TaskEvent
    from ngnd.embed.types import TaskFailure as TaskFailure
    from ngnd.embed.types import TaskRun as TaskRun
    from ngnd.embed.types import TaskStatus as TaskStatus
    from ngnd.runtime.context import TaskContext as TaskContext
    from ngnd.runtime.database import Database as Database
    from ngnd.runtime.handler_context import HandlerContext as HandlerContext
    from ngnd.runtime.locks import LockBusyError as LockBusyError
    from ngnd.runtime.queue.job import Job as Job
    from ngnd.runtime.queue.job import NewJob as NewJob
    from ngnd.runtime.queue.queue import Queue as Queue
    from ngnd.runtime.queue.session import Handle as Handle
    from ngnd.runtime.queue.work import Summary as Summary
    from ngnd.runtime.registry import Registry as Registry
    from ngnd.runtime.standalone import open_queue as open_queue
    from ngnd.sources.folder import FolderParser as FolderParser
    from ngnd.sources.folder import FolderSource as FolderSource
    from ngnd.sources.http import HttpSource as HttpSource
    from ngnd.sources.lines import FileSource as FileSource
    from ngnd.sources.lines import LineParser as LineParser
    from ngnd.sources.postgres import PostgresSource as PostgresSource
    from ngnd.sources.rows import RowParser as RowParser
    from ngnd.sources.sqlite import SqliteSource as SqliteSource
else:  # hidden from type checkers, which would otherwise accept any name
    _EXPORTS_BY_MODULE = {
        "core.problem": "InvalidError RefusedError",
        "embed.background": "BackgroundSchedule",
        "embed.fields": "TaskFields",
        "embed.hooks": "Hook LoggerHook",
        "embed.schedule": "Schedule ScheduleRunner",
        "embed.types": "CascadePolicy Coordinator Parser ScheduleStatus Source"
        " TaskDefinition TaskEvent TaskFailure TaskRun TaskStatus",
        "runtime.context": "TaskContext",
        "runtime.database": "Database",
        "runtime.handler_context": "HandlerContext",
        "runtime.locks": "LockBusyError",
        "runtime.queue.job": "Job NewJob",
        "runtime.queue.queue": "Queue",
        "runtime.queue.session": "Handle",
        "runtime.queue.work": "Summary",
        "runtime.registry": "Registry",
        "runtime.standalone": "open_queue",
        "sources.folder": "FolderParser FolderSource",
        "sources.http": "HttpSource",
        "sources.lines": "FileSource LineParser",
        "sources.postgres": "PostgresSource",
        "sources.rows": "RowParser",
        "sources.sqlite": "SqliteSource",
    }
    __all__ = [name for names in _EXPORTS_BY_MODULE.values() for name in names.split()]

    def __getattr__(name):
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names.split():
                return getattr(__import__(f"ngnd.{module}", fromlist=[name]), name)
        raise AttributeError(f"module 'ngnd' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
