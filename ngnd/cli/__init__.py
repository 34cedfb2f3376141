"""The ngn and ngnd commands."""
