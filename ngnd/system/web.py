"""HTTP requests that the scheduler itself makes: limited in time, with errors fit to be shown."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from http import client

from ngnd.core.problem import InvalidError
from ngnd.system.deadline import deadline
from ngnd.system.http_client import HttpRequest, RequestRefusedError
from ngnd.system.reasons import reason


@contextlib.contextmanager
def request(
    url: str, headers: Mapping[str, str], body: bytes | None, timeout_s: float
) -> Iterator[client.HTTPResponse]:
    """A POST, or with no body a GET. The timeout covers reading the response too.

    Raises InvalidError, whose message quotes no URL, header or password.
    """
    method = "GET" if body is None else "POST"
    with (
        deadline(timeout_s) as watch_socket,
        _safe_errors(),
        contextlib.closing(HttpRequest(method, url, headers, body)) as prepared,
    ):
        try:
            prepared.connect(timeout_s, watch_socket)
        except OSError as error:
            raise InvalidError(f"cannot connect: {_connect_failure(error)}") from None
        with prepared.send() as response:
            yield response


@contextlib.contextmanager
def _safe_errors() -> Iterator[None]:
    try:
        yield
    except InvalidError:
        raise
    except RequestRefusedError as error:
        raise InvalidError(str(error)) from None
    except (ConnectionError, client.IncompleteRead):
        raise InvalidError("the server hung up before it had answered in full") from None
    except client.BadStatusLine:
        raise InvalidError("the answer is not HTTP; check the port, and https://") from None
    except (OSError, client.HTTPException, ValueError) as error:
        raise InvalidError(f"the request failed: {reason(error)}") from None


def _connect_failure(error: OSError) -> str:
    if refusal := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return f"the proxy answered {refusal[1]}"
    return reason(error)
