"""ngnd, a systemd-native job scheduler. For the names here, see ngn-embedding(7)."""

# Every supervisor and job imports this file, so each name is loaded only when it is asked for.

__version__ = "0.1.0"

_HOMES = {
    "Registry": "runtime.registry",
}

__all__ = [
    "Registry",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ngnd.runtime.registry import Registry
else:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'ngnd' has no attribute {name!r}")
        return getattr(__import__(f"ngnd.{_HOMES[name]}", fromlist=[name]), name)

    def __dir__():
        return [*__all__, "__version__"]
