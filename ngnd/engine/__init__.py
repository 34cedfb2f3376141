"""The tick loop, gates, retries and adoption."""
