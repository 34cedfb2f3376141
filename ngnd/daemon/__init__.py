"""The engine assembled as a service or a project's scheduler."""
