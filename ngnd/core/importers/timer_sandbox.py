"""A service's protections, as a sandbox."""

from __future__ import annotations

from typing import Any

from ngnd.core.importers.timer_draft import TaskDraft

# The settings that are on or off, and the name of each in `protect`.
_SWITCHES = {
    "PrivateTmp": "tmp",
    "PrivateDevices": "devices",
    "PrivateNetwork": "network",
    "ProtectClock": "clock",
    "ProtectControlGroups": "cgroups",
    "ProtectHostname": "hostname",
    "ProtectKernelLogs": "kernel-logs",
    "ProtectKernelModules": "kernel-modules",
    "ProtectKernelTunables": "kernel-tunables",
    "LockPersonality": "personality",
    "MemoryDenyWriteExecute": "write-execute",
    "RestrictNamespaces": "namespaces",
    "RestrictRealtime": "realtime",
    "RestrictSUIDSGID": "setuid-files",
}
_PROTECT_SYSTEM = {"yes": ["usr"], "full": ["usr", "etc"], "strict": ["files"]}
_PROTECT_HOME = {"yes": ["homes"], "tmpfs": ["homes"], "read-only": ["home-files"]}
_IMPLIED_BY_DYNAMIC_USER = ("tmp", "setuid-files")
# The folders that systemd makes for a service, by the start of their settings' names.
_FOLDERS = {"State": "/var/lib", "Cache": "/var/cache", "Logs": "/var/log"}


def add_sandbox(draft: TaskDraft) -> None:
    # Read whether or not the files have them, since DynamicUser implies both.
    properties = draft.service.properties
    draft.use("ProtectSystem")
    draft.use("ProtectHome")
    protect = [
        *_PROTECT_SYSTEM.get(properties["ProtectSystem"], ()),
        *_PROTECT_HOME.get(properties["ProtectHome"], ()),
    ]
    for name, word in _SWITCHES.items():
        setting = draft.use(name)
        if (setting and setting.is_on) or (
            properties["DynamicUser"] and word in _IMPLIED_BY_DYNAMIC_USER
        ):
            protect.append(word)
        elif setting and not setting.is_off:  # such as a list of namespaces
            draft.lose_protection(setting)
    if setting := draft.use("SystemCallArchitectures"):
        if setting.value == "native":
            protect.append("architecture")
        else:
            draft.lose_protection(setting)

    sandbox: dict[str, Any] = {
        "protect": protect,
        "writable": _paths(draft, "ReadWritePaths") + _service_folders(draft),
        "readable": _paths(draft, "ReadOnlyPaths"),
        "syscalls": _syscalls(draft),
    }
    if protect or sandbox["readable"] or sandbox["syscalls"]:
        parts = {name: part for name, part in sandbox.items() if part}
        draft.fields["sandbox"] = {"protect": protect} | parts
    if draft.value("NoNewPrivileges") and "sandbox" not in draft.fields:
        draft.fields["allow_setuid"] = False


def _paths(draft: TaskDraft, name: str) -> list[str]:
    """With `-`, a path need not exist. A sandbox needs each of its paths."""
    paths = []
    for written in draft.value(name) or ():
        path = written.lstrip("-+")
        if not written.startswith("-") or draft.host.path_exists(path):
            paths.append(path)
        elif setting := draft.use(name):
            draft.remark(setting, f"{path} is left out, as it does not exist now")
    return paths


def _service_folders(draft: TaskDraft) -> list[str]:
    """Folders that outlive a run. The service has made them, if it has ever run."""
    folders = []
    for kind, parent in _FOLDERS.items():
        draft.use(f"{kind}DirectoryMode")
        if not (setting := draft.use(f"{kind}Directory")):
            continue
        if draft.service.properties["DynamicUser"]:  # they belong to an account that is gone
            draft.lose_protection(setting)
            continue
        paths = [f"{parent}/{name}" for name in draft.service.properties[setting.name]]
        draft.fields["env"][f"{kind.upper()}_DIRECTORY"] = ":".join(paths)
        folders += paths
        for path in paths:
            if not draft.host.path_exists(path):
                draft.remark(setting, f"ngnd does not make {path}; make it for the job's user")
    return folders


def _syscalls(draft: TaskDraft) -> list[str]:
    if not (setting := draft.use("SystemCallFilter")):
        return []
    lines = [line.value for line in draft.service.settings[setting.name]]
    if any(":" in line for line in lines):  # an error number for one call
        draft.lose_protection(setting)
        return []
    error = draft.use("SystemCallErrorNumber")
    if not error or error.value != "EPERM":
        draft.remark(error or setting, "a call that the filter refuses now fails with EPERM")
    return lines
