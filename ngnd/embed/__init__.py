"""The engine assembled inside an application."""
