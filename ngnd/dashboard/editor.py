"""The live editor. The browser never sees the endpoint's token: this server sends the code on."""

from __future__ import annotations

import http.client
import json
import re
from contextlib import closing
from urllib.parse import urlsplit

from flask import Blueprint, abort, redirect, render_template, request
from flask.typing import ResponseReturnValue

from ngnd.api.messages import StatusRequest
from ngnd.core.loopback import ADDRESS
from ngnd.core.problem import RefusedError
from ngnd.daemon.live import MAX_CODE_BYTES, token_file
from ngnd.dashboard.runs import run_page_values
from ngnd.dashboard.site import Site, int_arg, page_context
from ngnd.dashboard.versions import ListingLine

pages = Blueprint("editor", __name__)

REQUEST_TIMEOUT_S = 60
MAX_QUOTED_CHARS = 500
EXAMPLE_CODE = """\
def task(ctx):
    with ctx.timing.start("sum"):
        total = sum(range(1_000_000))
    ctx.log.info("counted")
    return {"total": total}
"""


@pages.before_request
def require_live() -> None:
    if not page_context().site.live_url:
        abort(404, "The editor is off. Start the dashboard as `ngn run` says, with --live.")


@pages.get("/live")
def page() -> str:
    run_details = run_page_values(int_arg("run")) if "run" in request.args else {}
    last_code = run_details["version"]["code"] if run_details.get("version") else None
    return render_template("live.html", **run_details, draft=last_code or EXAMPLE_CODE)


@pages.post("/live")
def run() -> ResponseReturnValue:
    code = request.form["code"].replace("\r\n", "\n")  # forms send CRLF
    try:
        run_id = _send(page_context().site, code.encode())
    except RefusedError as error:
        return render_template(
            "live.html", draft=code, error=str(error), quoted=_quoted_line(code, str(error))
        )
    return redirect(page_context().link("live", run=run_id), 303)


def _quoted_line(code: str, error: str) -> ListingLine | None:
    """The line that an error such as `_live.py:3: not valid Python` is about."""
    place, lines = re.search(r"\.py:(\d+): ", error), code.split("\n")
    if place is None or not 0 < int(place[1]) <= len(lines):
        return None
    return ListingLine("removed", place[1], lines[int(place[1]) - 1][:MAX_QUOTED_CHARS])


def _send(site: Site, code: bytes) -> int:
    if len(code) > MAX_CODE_BYTES:
        raise RefusedError(f"the code is over {MAX_CODE_BYTES} bytes")
    port, token = _credentials(site)
    try:
        with closing(
            http.client.HTTPConnection(ADDRESS, port, timeout=REQUEST_TIMEOUT_S)
        ) as connection:
            connection.request("POST", "/run", code, {"Authorization": f"Bearer {token}"})
            answer = json.load(connection.getresponse())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RefusedError(f"{site.live_url} does not answer ({error}); is ngn run up?") from None
    if "error" in answer:
        raise RefusedError(answer["error"])
    return int(answer["run"])


def _credentials(site: Site) -> tuple[int | None, str]:
    """Read for each run, since the token is new whenever `ngn run` starts."""
    assert site.locations and site.live_url
    # After a crash the file stays, and the port may by now be someone else's.
    page_context().send(StatusRequest(), REQUEST_TIMEOUT_S)
    try:
        with open(token_file(site.locations)) as file:
            endpoint = json.load(file)
    except (OSError, ValueError):
        raise RefusedError("this scheduler has no live endpoint; start it by ngn run") from None
    port = urlsplit(endpoint["url"]).port
    if port != urlsplit(site.live_url).port:
        raise RefusedError(f"this project is at {endpoint['url']}; give that to ngn ui --live")
    return port, endpoint["token"]
