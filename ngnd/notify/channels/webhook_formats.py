"""The bodies that a webhook can post, one for each value of `format`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping

from ngnd.notify.alert import Alert
from ngnd.notify.transports import http

_MAX_JSON_TEXT_BYTES = 16_000
_MAX_SLACK_BYTES = 3500
_MAX_DISCORD_BYTES = 1900
_MAX_TEXT_BYTES = 4000  # ntfy turns a longer message into a file
# Teams takes 28 KB. JSON's escapes can triple the text, and each paragraph adds 100 bytes.
_MAX_TEAMS_BYTES = 4000
_MAX_TEAMS_PARAGRAPHS = 80
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _code_block(text: str) -> str:
    """In a code block that it cannot close, a job's output is neither markup nor a mention."""
    return "```\n" + text.replace("```", "'''") + "```"


def _json_body(alert: Alert) -> str:
    text = alert.text(_MAX_JSON_TEXT_BYTES)
    return json.dumps({"text": text, "subject": alert.subject, **alert.to_json()})


def _slack_body(alert: Alert) -> str:
    text = alert.text(_MAX_SLACK_BYTES).translate(_SLACK_ESCAPES)
    return json.dumps({"text": _code_block(text)})


def _discord_body(alert: Alert) -> str:
    content = _code_block(alert.text(_MAX_DISCORD_BYTES))
    return json.dumps({"content": content, "allowed_mentions": {"parse": []}})


def _teams_body(alert: Alert) -> str:
    """An Adaptive Card, with a paragraph for each line."""
    subject, *lines = filter(str.strip, alert.text(_MAX_TEAMS_BYTES).split("\n"))
    if len(lines) > _MAX_TEAMS_PARAGRAPHS:
        half = _MAX_TEAMS_PARAGRAPHS // 2
        lines = [*lines[:half], "[...]", *lines[-half:]]
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "msteams": {"width": "Full"},
        "body": [
            _teams_paragraph(subject, weight="Bolder"),
            *(_teams_paragraph(line, fontType="Monospace") for line in lines),
        ],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return json.dumps({"type": "message", "attachments": [attachment]}, separators=(",", ":"))


def _teams_paragraph(text: str, **style: str) -> dict[str, object]:
    """A TextRun, because Teams would read a TextBlock as Markdown."""
    text_run = {"type": "TextRun", "text": text, **style}
    return {"type": "RichTextBlock", "spacing": "None", "inlines": [text_run]}


def _text_body(alert: Alert) -> str:
    return alert.text(_MAX_TEXT_BYTES)


# For each value of `format`: the request's headers, and the function that makes its body.
FORMATS: dict[str, tuple[Mapping[str, str], Callable[[Alert], str]]] = {
    "json": (http.JSON_HEADERS, _json_body),
    "slack": (http.JSON_HEADERS, _slack_body),
    "discord": (http.JSON_HEADERS, _discord_body),
    "teams": (http.JSON_HEADERS, _teams_body),
    "text": (http.TEXT_HEADERS, _text_body),
}
_FORMAT_BY_DOMAIN = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    "discord.com": "discord",
    "discordapp.com": "discord",
    "ntfy.sh": "text",
}


def default_format(host: str) -> str:
    """The format for a host in lower case. Subdomains count, as in canary.discord.com."""
    dotted = "." + host.removesuffix(".")
    for domain, format_name in _FORMAT_BY_DOMAIN.items():
        if dotted.endswith(f".{domain}"):
            return format_name
    return "json"
