"""Parsing and validating definitions, and turning them into tasks."""
