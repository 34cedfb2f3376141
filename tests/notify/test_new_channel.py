"""A new kind of channel takes one class and one entry in `CHANNEL_KINDS`."""

from dataclasses import dataclass

import pytest

from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.locations import project
from ngnd.notify import channels
from ngnd.notify.channels.base import Channel
from ngnd.sources.settings_file import parse_settings
from tests.notify.test_notifier import NotifierDriver
from tests.support import wait_for


@dataclass(frozen=True)
class FileChannel(Channel):
    """Appends each alert's summary to a file."""

    kind = "file"
    label = "file: PATH"
    option_names = ("prefix",)

    path: str
    prefix: str

    @classmethod
    def parse(cls, options):
        return cls(options.path("file"), options.text("prefix") if "prefix" in options else "")

    def send(self, alert, context):
        with open(self.path, "a") as file:
            print(self.prefix, alert.summary, file=file)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(channels, "CHANNEL_KINDS", [*channels.CHANNEL_KINDS, FileChannel])


def settings_with(root, channel):
    return parse_settings(f"channels: {{ops: {channel}}}".encode(), project(str(root)), "ngn.yaml")


def test_it_is_read_from_the_settings_and_gets_alerts(tmp_path, web):
    log = tmp_path / "alerts.log"
    log.touch()
    scheduler = NotifierDriver(tmp_path, web)
    scheduler.settings = settings_with(tmp_path, f"{{file: {log}, prefix: ALERT}}")
    scheduler.restart()
    scheduler.define()
    scheduler.end("failure")
    scheduler.end("success")
    expected = "ALERT job failed (exit code 3)\nALERT job has recovered\n"
    wait_for(lambda: log.read_text() == expected, "both alerts")
    scheduler.notifier.close()


@pytest.mark.parametrize(
    ("channel", "message"),
    [
        ("{fiel: /log}", "`webhook: URL`, `command: TEXT` or `file: PATH`"),
        ("{file: /log, mode: 600}", "file channel has no option 'mode'; it takes prefix, timeout"),
        ("{file: log}", "file must be an absolute path"),
    ],
)
def test_errors_in_the_settings_know_of_it(tmp_path, channel, message):
    with pytest.raises(DefinitionError, match=f"ngn.yaml:1: channels.*{message}"):
        settings_with(tmp_path, channel)
