"""The one assembly of store, sources, executor, fleet and engine."""
