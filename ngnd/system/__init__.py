"""Thin wrappers around the operating system and its services."""
