"""Fixtures for the tests of storage."""

from tests.support.small_disk import disk  # noqa: F401
