"""ngn ui: serve the dashboard on loopback."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import socket
import sys
from typing import TYPE_CHECKING

from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import print_stderr
from ngnd.core.loopback import ADDRESS, cross_site_reason
from ngnd.core.problem import RefusedError
from ngnd.sources.locate import may_set

if TYPE_CHECKING:
    from ngnd.dashboard.site import Site


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--db", metavar="FILE", help="show this history instead")
    parser.add_argument(
        "--port",
        type=_port,
        default=3000,
        help="the port to listen on, or 0 for any free one (default: 3000)",
    )
    parser.add_argument(
        "--live",
        metavar="URL",
        type=_live_url,
        help="enable the live editor, with the URL that ngn run prints",
    )


def _port(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,5}", text) and int(text) <= 65535):
        raise argparse.ArgumentTypeError("give a number from 0 to 65535")
    return int(text)


def _live_url(text: str) -> str:
    found = re.fullmatch("http://([^/]+:([0-9]+))/?", text)
    if not found or cross_site_reason(found[1], None) or not _port(found[2]):
        raise argparse.ArgumentTypeError(f"give the URL that ngn run prints: http://{ADDRESS}:PORT")
    return text


def run(args: argparse.Namespace) -> int:
    import logging

    from waitress.server import create_server

    from ngnd.dashboard.app import MAX_REQUEST_BYTES, create_app

    site = _site(args)
    app = create_app(site)
    try:
        listener = socket.create_server((ADDRESS, args.port))
    except OSError as error:
        raise RefusedError(
            f"cannot listen on {ADDRESS}:{args.port} ({os.strerror(error.errno or 0)}); "
            "choose another with --port"
        ) from None
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns of every short wait
    server = create_server(
        app, sockets=[listener], threads=8, max_request_body_size=MAX_REQUEST_BYTES
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print_stderr(f"Showing {site.history_path}. Open this link, and do not share it. Ctrl-C stops.")
    print(f"http://{ADDRESS}:{listener.getsockname()[1]}/?token={app.token}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        server.run()
    return 0


def _site(args: argparse.Namespace) -> Site:
    from ngnd.dashboard.site import Site

    context = CommandContext(args.root)
    is_own_history = True
    if args.db:
        # A file that was named must exist; the project's own history may be yet to come.
        os.stat(args.db)
        try:
            is_own_history = os.path.samefile(args.db, context.history_path)
        except (OSError, RefusedError):
            is_own_history = False
        context.history_path = os.path.abspath(args.db)
    if not context.keeps_history or context.history_or_none():
        context.refuse_delegate()
        context.history.close()  # opening it refuses whatever cannot be shown
    if args.live and not (is_own_history and context.locations.root):
        raise RefusedError("--live needs a project and its own history; give --root, and no --db")
    if not is_own_history:
        return Site(context.history_path)
    return Site(context.history_path, context.locations, args.live, _coordinator(context))


def _coordinator(context: CommandContext) -> str | None:
    try:
        if may_set(context.locations, "coordinator"):
            return context.settings.coordinator
    except RefusedError as error:
        print_stderr(f"showing only this host's runs: {error}")
    return None
