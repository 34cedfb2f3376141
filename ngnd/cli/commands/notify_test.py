"""ngn notify-test"""

from __future__ import annotations

import argparse
import os

from ngnd.cli import scheduler
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import escape_controls
from ngnd.core.problem import RefusedError
from ngnd.notify.alert import AlertFactory
from ngnd.notify.channels import find_channel
from ngnd.notify.channels.base import DeliveryContext
from ngnd.notify.errors import DeliveryError
from ngnd.sources.settings_file import load_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "channel", metavar="CHANNEL", help="a name from the `channels` setting, or mailto:ADDRESS"
    )
    parser.epilog = "Makes one attempt, from this process, using the settings file as it is now."


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    locations = context.locations
    channel = find_channel(args.channel, load_settings(locations).channels)
    alert = AlertFactory(os.uname().nodename, locations.root).create(
        "test", "a test alert", "someone ran ngn notify-test; nothing is wrong"
    )
    try:
        channel.deliver(alert, DeliveryContext(is_service=locations.root is None, show_output=True))
    except DeliveryError as error:
        raise RefusedError(f"cannot deliver to {args.channel}: {error}") from None
    print(escape_controls(f"{args.channel} accepted the alert"))
    scheduler.warn_if_settings_not_reloaded(context)
    return 0
