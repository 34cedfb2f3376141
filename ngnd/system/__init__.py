"""Thin doors to the operating system."""
