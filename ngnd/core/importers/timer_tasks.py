"""Turning a timer and its service into a definition that behaves as they did."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.definitions.fields import FIELDS, build_task
from ngnd.core.importers.timer_commands import CommandConverter, add_variables
from ngnd.core.importers.timer_draft import TaskDraft, TimerHost, duration
from ngnd.core.importers.timer_sandbox import add_sandbox
from ngnd.core.importers.unit_file import INFINITY, Unit, UnitSetting
from ngnd.core.problem import InvalidError
from ngnd.core.task import Origin

# Settings that mean nothing to a task, or whose purpose ngnd serves anyway.
_NEEDLESS = re.compile(
    r"Description|Documentation|Unit|Type|AccuracySec|FixedRandomDelay|RemainAfterElapse"
    r"|DefaultDependencies|RefuseManual(Start|Stop)|CollectMode|SourcePath|Syslog\w+|\w+Accounting"
    r"|ExecReload|NotifyAccess|RestartSec|StartLimit\w+|Log(RateLimit\w+|LevelMax|ExtraFields)"
)
# Settings without which a job still does its work and is no less confined, with any advice.
_DISPENSABLE = {
    "OnFailure": "a failure is mailed to root, or see `notify`",
    "OnSuccess": "see `after`",
    "Restart": "see `retry`",
    "WakeSystem": "ngnd cannot wake the machine",
    "OnClockChange": "",
    "OnTimezoneChange": "",
    "RandomizedOffsetSec": "see `jitter`",
    "Before": "other units cannot wait for a task",
    "Conflicts": "between tasks, see `exclusive`",
    "PartOf": "",
    "RemainAfterExit": "with it the timer started the service only once, but the task will repeat",
    "ImportCredential": "if any is in use, add `secrets`",
    "CPUWeight": "see `nice`",
    "CPUSchedulingPolicy": "see `nice`",
    "CPUSchedulingPriority": "see `nice`",
    "MemoryHigh": "see `limits.memory`",
    "OOMScoreAdjust": "",
    "OOMPolicy": "",
    "KillSignal": "a job gets TERM",
    "PIDFile": "",
    "WatchdogSec": "see `timeout`",
}
# Protections and features that are off unless a unit turns them on.
_OFF_BY_DEFAULT = re.compile(r"(Private|Protect|Restrict|Remove|Remain|Wake|On|Mount)\w+|Restart")
_DEFAULT_VALUES = {"ProtectProc": "default", "ProcSubset": "all", "DevicePolicy": "auto"}
_DEFAULT_STREAMS = ("journal", "journal+console", "syslog", "inherit", "null")
# What every service comes after, and what a late fire at boot waits for anyway.
_BOOT_UNITS = re.compile(
    r"(network(-online|-pre)?|nss(-user)?-lookup|local-fs|time-s(et|ync)|sysinit|basic|multi-user"
    r"|timers|shutdown|initrd-switch-root)\.target"
    r"|(systemd-networkd|NetworkManager|connman|networking)(-wait-online)?\.service|-\.mount"
)
_BOOT_TIMERS = ("OnBootSec", "OnStartupSec", "OnActiveSec")
_IDLE_IO_CLASS, _BEST_EFFORT_IO_CLASS = 3, 2


def convert_timer(timer: Unit, service: Unit, host: TimerHost, *, enabled: bool) -> TaskDraft:
    """Raises InvalidError if no task can stand for them."""
    draft = TaskDraft(timer, service, host)
    fields = draft.fields
    fields["key"] = timer.name.removesuffix(".timer")
    if service.last("Description"):
        fields["description"] = service.properties["Description"]
    if not enabled:
        fields["enabled"] = False
    delay_s = _add_trigger(draft)
    _add_account(draft)
    quoted_in_files = add_variables(draft)
    add_sandbox(draft)
    CommandConverter(draft, quoted_in_files).add_fields(delay_s)
    _add_priorities(draft)
    _add_limits(draft)
    _add_stopping(draft)
    _add_requirements(draft)
    for setting in draft.unused():
        _account_for(draft, setting)
    draft.remarks = sorted(set(draft.remarks))
    draft.fields = {name: fields[name] for name in FIELDS if fields.get(name) not in (None, [], {})}
    try:
        build_task(draft.fields, Origin("", ""))
    except DefinitionError as error:
        problem = error.problems[0]
        raise InvalidError(f"{problem.field}: {problem.message}") from None
    return draft


def _add_trigger(draft: TaskDraft) -> int:
    """Returns the seconds that a run must wait, for a timer that counts only from the boot."""
    timer, fields = draft.timer, draft.fields
    spans: dict[str, int] = {}  # the shortest of each kind, in microseconds
    for name, span, _ in timer.properties["TimersMonotonic"]:
        name = name.replace("USec", "Sec")
        spans[name] = min(span, spans.get(name, span))
    others = {
        name: setting
        for name in (*_BOOT_TIMERS, "OnUnitActiveSec", "OnUnitInactiveSec")
        if (setting := draft.use(name, timer)) and name in spans
    }
    draft.use("OnCalendar", timer)
    draft.use("Persistent", timer)
    draft.use("DeferReactivation", timer)
    delay_s = 0
    if timer.properties["TimersCalendar"]:
        _add_calendar(draft)
    elif "OnUnitActiveSec" in others:
        fields |= {"every": duration(spans["OnUnitActiveSec"]), "catch_up": "last"}
        draft.remark(others.pop("OnUnitActiveSec"), "`every` counts from 1970, not from the boot")
    elif others.pop("OnUnitInactiveSec", None):
        fields["every"] = {"interval": duration(spans["OnUnitInactiveSec"]), "from": "end"}
    elif others:
        first = min(others, key=spans.__getitem__)
        fields["schedule"], delay_s = "@reboot", spans[first] // 1_000_000
        if len(timer.settings[first]) == 1:
            del others[first]
    else:
        raise InvalidError("it has no time at which it fires")
    for name, setting in others.items():
        if "every" in fields and name in _BOOT_TIMERS:
            draft.remark(setting, "after a boot the task runs only if a fire was missed")
        else:
            draft.leave_out(setting, "a task has one kind of trigger, so add another task for it")
    if draft.use("RandomizedDelaySec", timer) and timer.properties["RandomizedDelayUSec"]:
        fields["jitter"] = duration(timer.properties["RandomizedDelayUSec"])
    return delay_s


def _add_calendar(draft: TaskDraft) -> None:
    timer, fields = draft.timer, draft.fields
    loaded = [expression for _, expression, _ in reversed(timer.properties["TimersCalendar"])]
    written = [setting.value for setting in timer.settings.get("OnCalendar", ())]
    # `daily` reads better than what systemd makes of it.
    is_literal = len(written) == len(loaded) and "%" not in "".join(written)
    expressions = written if is_literal else loaded
    fields["calendar"] = expressions[0] if len(expressions) == 1 else expressions
    fields["timezone"] = "local"
    if timer.properties["Persistent"]:
        fields["catch_up"] = "last"
    if not timer.properties.get("DeferReactivation"):
        fields["overlap"] = "queue"  # a time that passes during a run starts the next at its end


def _add_account(draft: TaskDraft) -> None:
    fields = draft.fields
    fields["user"], fields["group"] = draft.value("User") or "root", draft.value("Group") or None
    if draft.value("DynamicUser") and not draft.host.is_user(draft.service.properties["User"]):
        fields["user"], fields["group"] = "private", None
    folder = (draft.value("WorkingDirectory") or "/").lstrip("!-")
    is_optional = draft.service.properties["WorkingDirectory"].startswith(("!", "-"))
    if folder != "~":  # the home is a task's default
        fields["cwd"] = "/" if is_optional and not draft.host.path_exists(folder) else folder
    if (mask := draft.value("UMask")) is not None:
        fields["umask"] = f"{mask:03o}"


def _add_priorities(draft: TaskDraft) -> None:
    draft.fields["nice"] = draft.value("Nice")
    io_class, priority = draft.use("IOSchedulingClass"), draft.use("IOSchedulingPriority")
    if not (setting := io_class or priority):
        return
    properties = draft.service.properties
    if properties["IOSchedulingClass"] == _IDLE_IO_CLASS:
        draft.fields["ionice"] = "idle"
    elif properties["IOSchedulingClass"] == _BEST_EFFORT_IO_CLASS:
        draft.fields["ionice"] = properties["IOSchedulingPriority"]
    elif setting.value != "none":
        draft.leave_out(setting, "the highest `ionice` is 0")


def _add_limits(draft: TaskDraft) -> None:
    def limit(name: str, property_name: str | None = None) -> int | None:
        value: int | None = draft.value(name, property_name)
        return None if value == INFINITY else value

    memory = limit("MemoryMax") or limit("MemoryLimit")
    cpu_us_per_s = limit("CPUQuota", "CPUQuotaPerSecUSec")
    limits = {
        "memory": memory and _size(memory),
        "cpu": cpu_us_per_s and f"{max(1, cpu_us_per_s // 10_000)}%",
        "tasks": limit("TasksMax"),
        "io_weight": limit("IOWeight"),
        "open_files": limit("LimitNOFILE", "LimitNOFILESoft"),
    }
    draft.fields["limits"] = {name: value for name, value in limits.items() if value}
    if memory:
        draft.use("MemorySwapMax")  # `memory` includes swap


def _size(size_bytes: int) -> str:
    for unit, shift in (("G", 30), ("M", 20)):
        if size_bytes % (1 << shift) == 0:
            return f"{size_bytes >> shift}{unit}"
    return f"{size_bytes >> 10}K"


def _add_stopping(draft: TaskDraft) -> None:
    both = draft.value("TimeoutSec", "TimeoutStopUSec")
    if wait := draft.value("TimeoutStopSec", "TimeoutStopUSec") or both:
        draft.fields["kill_after"] = "1d" if wait == INFINITY else duration(wait)
    mode = draft.use("KillMode")
    if mode and mode.value in ("process", "none"):
        draft.fields["leftovers"] = "wait"
        draft.remark(mode, "a process that the job leaves behind now keeps its run going")
    if draft.service.properties["Type"] == "forking":
        draft.fields["leftovers"] = "wait"


def _add_requirements(draft: TaskDraft) -> None:
    """Systemd starts what a service needs, but a task only waits for it."""
    draft.use("RequiresMountsFor")  # systemd has added their mounts to Requires
    required = [
        draft.host.unit_properties(name)["Where"]
        for name in sorted(draft.service.properties["Requires"])
        if name.endswith(".mount") and not _BOOT_UNITS.fullmatch(name)
    ]
    seen = set()
    for kind in ("Requires", "Requisite", "BindsTo", "Wants", "After"):
        for unit in (draft.service, draft.timer):
            draft.use(kind, unit)
            for setting, name in _named_units(unit, kind):
                other = draft.host.unit_properties(name)
                is_needed = kind not in ("Wants", "After")
                is_known = name in seen or other.get("Where") in required or name.endswith(".timer")
                if is_known or (other["LoadState"] == "not-found" and not is_needed):
                    continue
                seen.add(name)
                if is_needed or other["ActiveState"] == "active":
                    required.append(name)
                    draft.remark(
                        setting, f"a fire fails unless {name} is active; nothing starts it"
                    )
                else:
                    draft.leave_out(
                        setting, f"the task does not wait for {name}, which is inactive"
                    )
    for name in ("Before", "Conflicts"):
        for unit in (draft.service, draft.timer):
            if not any(_named_units(unit, name)):
                draft.use(name, unit)
    draft.fields["requires"] = required


def _named_units(unit: Unit, kind: str) -> Iterator[tuple[UnitSetting, str]]:
    """The property also has units that systemd added, so it only serves to resolve specifiers."""
    for setting in unit.settings.get(kind, ()):
        for word in setting.value.split():
            pattern = ".*".join(map(re.escape, re.split("%.", word)))
            matches = [name for name in unit.properties[kind] if re.fullmatch(pattern, name)]
            for name in sorted(matches) if "%" in word else [word]:
                if not _BOOT_UNITS.fullmatch(name):
                    yield setting, name


def _account_for(draft: TaskDraft, setting: UnitSetting) -> None:
    """A setting that no field stands for. One that is not known here may be a protection."""
    name = setting.name
    if _NEEDLESS.fullmatch(name) or (setting.is_off and _OFF_BY_DEFAULT.fullmatch(name)):
        return
    if _DEFAULT_VALUES.get(name) == setting.value:
        return
    if name.startswith("Standard") and setting.value in _DEFAULT_STREAMS:
        if setting.value == "null" and name != "StandardInput":
            draft.remark(setting, "output is now kept; for none, set `limits: {output: 0}`")
    elif name in _DISPENSABLE:
        draft.leave_out(setting, _DISPENSABLE[name])
    else:
        draft.lose_protection(setting)
