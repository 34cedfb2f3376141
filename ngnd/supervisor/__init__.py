"""The process that owns one run. It loads little beyond the standard library."""
