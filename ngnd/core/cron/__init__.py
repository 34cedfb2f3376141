"""Cron expressions: parsing them, finding their fires, and describing them."""
