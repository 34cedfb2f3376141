"""ngnd, a systemd-native job scheduler."""

__version__ = "0.1.0"
