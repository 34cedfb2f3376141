"""The `channels` setting: where alerts go. No message here repeats a URL or a password."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from ngnd.core.problem import InvalidError
from ngnd.core.task import Pairs
from ngnd.core.timing import Millis
from ngnd.core.units import parse_duration

MAILTO = "mailto:"  # in `notify.to`, an address for the host's sendmail; it needs no channel
FORMATS = ("json", "slack", "discord", "text")
_SMTP_PORTS = {"smtp": 587, "smtps": 465, "smtp+plain": 25}
_OPTIONS = {
    "mail": ("from", "smtp", "password_file", "sendmail", "timeout"),
    "webhook": ("format", "headers", "timeout"),
    "command": ("user", "timeout"),
}
_TIMEOUT = 30_000


@dataclass(frozen=True, slots=True)
class Smtp:
    host: str
    port: int
    security: str  # tls, starttls or none
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: str | None = None


@dataclass(frozen=True, slots=True)
class Mail:
    to: tuple[str, ...]
    sender: str | None = None
    smtp: Smtp | None = None
    sendmail: str = "/usr/sbin/sendmail"
    timeout: Millis = _TIMEOUT


@dataclass(frozen=True, slots=True)
class Webhook:
    url: str = field(repr=False)
    format: str = "json"
    headers: Pairs = field(default=(), repr=False)
    timeout: Millis = _TIMEOUT


@dataclass(frozen=True, slots=True)
class Command:
    argv: tuple[str, ...] = field(repr=False)
    user: str | None = None
    timeout: Millis = _TIMEOUT


Channel = Mail | Webhook | Command


def find_channel(name: str, channels: Mapping[str, Channel]) -> Channel:
    """The channel that a name in `notify.to` stands for."""
    if name.startswith(MAILTO):
        return Mail((_address(name.removeprefix(MAILTO)),))
    if name in channels:
        return channels[name]
    if "@" in name and "/" not in name:
        raise InvalidError(f"{name!r} is not a channel; write {MAILTO}{name}")
    fix = f"use {', '.join(channels)}, or add it" if channels else "add it"
    shown = "a URL" if "/" in name else repr(name)
    raise InvalidError(f"{shown} is not a channel; {fix} under `channels` in the settings")


def parse_channel(name: str, raw: object) -> Channel:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InvalidError("a channel's name is up to 100 letters, digits and . _ -")
    kinds = [kind for kind in _OPTIONS if kind in raw] if isinstance(raw, Mapping) else []
    if not isinstance(raw, Mapping) or len(kinds) != 1:
        raise InvalidError("give exactly one of `mail: ADDRESS`, `webhook: URL` or `command: TEXT`")
    kind = kinds[0]
    for option in raw:
        if option != kind and option not in _OPTIONS[kind]:
            known = ", ".join(_OPTIONS[kind])
            raise InvalidError(f"a {kind} channel has no option {option!r}; it takes {known}")
    timeout = parse_duration(str(raw["timeout"])) if "timeout" in raw else _TIMEOUT
    if not 0 < timeout <= 3_600_000:
        raise InvalidError("timeout must be above zero and at most 1h")
    return {"mail": _mail, "webhook": _webhook, "command": _command}[kind](raw, timeout)


def _mail(raw: Mapping[str, Any], timeout: Millis) -> Channel:
    to = tuple(_address(one) for text in _texts(raw, "mail") for one in text.split(","))
    sender = _address(_text(raw, "from")) if "from" in raw else None
    if "smtp" in raw:
        if "sendmail" in raw:
            raise InvalidError("give `smtp` or `sendmail`, not both")
        return Mail(to, sender, _smtp(raw), timeout=timeout)
    if "password_file" in raw:
        raise InvalidError("password_file is for `smtp`; add that, or drop it")
    if "sendmail" in raw:
        return Mail(to, sender, sendmail=_path(raw, "sendmail"), timeout=timeout)
    return Mail(to, sender, timeout=timeout)


def _smtp(raw: Mapping[str, Any]) -> Smtp:
    url = _url(raw, "smtp", tuple(_SMTP_PORTS))
    if url.path.strip("/") or url.query or url.fragment:
        raise InvalidError("smtp takes only user, password, host and port; percent-encode / ? #")
    host = url.hostname or ""
    local = host in ("localhost", "127.0.0.1", "::1")
    plain = url.scheme == "smtp+plain" or (url.scheme == "smtp" and local)
    password_file = _path(raw, "password_file") if "password_file" in raw else None
    if bool(url.username) != bool(url.password) + bool(password_file):
        raise InvalidError("smtp needs a user and one password, in the URL or in password_file")
    if url.username and plain and not local:
        raise InvalidError("smtp+plain would send the password unencrypted; use smtp or smtps")
    return Smtp(
        host,
        url.port or _SMTP_PORTS["smtp+plain" if plain else url.scheme],
        "none" if plain else "tls" if url.scheme == "smtps" else "starttls",
        unquote(url.username) if url.username else None,
        unquote(url.password) if url.password else None,
        password_file,
    )


def _webhook(raw: Mapping[str, Any], timeout: Millis) -> Channel:
    host = _url(raw, "webhook", ("https", "http")).hostname or ""
    usual = {"hooks.slack.com": "slack", "discord.com": "discord", "ntfy.sh": "text"}
    style = raw.get("format", usual.get(host, "json"))
    if style not in FORMATS:
        raise InvalidError(f"format must be one of {', '.join(FORMATS)}")
    headers = raw.get("headers", {})
    if not isinstance(headers, Mapping):
        raise InvalidError("headers must be a mapping, such as {Authorization: Bearer abc}")
    pairs = tuple((str(name), str(value).strip()) for name, value in headers.items())
    for name, value in pairs:
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or not re.fullmatch(r"[ -~]*", value):
            raise InvalidError("a header is a plain name and one line of ASCII text")
    return Webhook(_text(raw, "webhook"), style, pairs, timeout)


def _command(raw: Mapping[str, Any], timeout: Millis) -> Channel:
    argv = _texts(raw, "command")
    if isinstance(raw["command"], str):
        argv = ("/bin/bash", "-e", "-o", "pipefail", "-c", *argv)
    return Command(argv, _text(raw, "user") if "user" in raw else None, timeout)


def _texts(raw: Mapping[str, Any], option: str) -> tuple[str, ...]:
    values = raw[option] if isinstance(raw[option], list | tuple) else [raw[option]]
    plain = all(type(value) in (str, int) and "\0" not in str(value) for value in values)
    if not (values and plain and str(values[0]).strip()):
        raise InvalidError(f"{option} needs text")
    return tuple(map(str, values))


def _text(raw: Mapping[str, Any], option: str) -> str:
    if isinstance(raw[option], list | tuple):
        raise InvalidError(f"{option} takes one value, not a list")
    return _texts(raw, option)[0].strip()


def _path(raw: Mapping[str, Any], option: str) -> str:
    path = _text(raw, option)
    if not path.startswith("/"):
        raise InvalidError(f"{option} must be an absolute path")
    return path


def _address(text: str) -> str:
    text = text.strip()
    pattern = r"\w[\w.+=%'#-]{0,63}(@[\w-]+(\.[\w-]+)*)?"
    if len(text) > 254 or not re.fullmatch(pattern, text, re.ASCII):
        raise InvalidError(f"{text[:80]!r} is not a mail address; write ops@example.com or root")
    return text


def _url(raw: Mapping[str, Any], option: str, schemes: tuple[str, ...]) -> SplitResult:
    text = _text(raw, option)
    try:
        url = urlsplit(text)
        whole = text.isprintable() and " " not in text
        if whole and url.scheme in schemes and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    starts = " or ".join(f"{scheme}://" for scheme in schemes)
    raise InvalidError(f"{option} is not a URL; write {starts}, then a host, with no spaces")
