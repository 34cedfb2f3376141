"""Converting other schedulers' jobs into definitions."""
