"""What the tests share."""

import os
import time

import pytest

SOAK = os.environ.get("NGND_SOAK") == "1"


def wait_for(condition, what="a condition", seconds=30):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"gave up after {seconds} s waiting for {what}")
        time.sleep(0.05)
    return value


def need(condition, why):
    """Skip a test that this machine cannot run; in CI, fail it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
