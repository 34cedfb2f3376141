"""`Generic` and the type of a payload, without the import of `typing` when a job runs."""

from types import GenericAlias

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
    from typing import Generic as Generic

    from typing_extensions import TypeVar

    Payload = TypeVar("Payload", default=Any)
else:
    Payload = object

    class Generic:
        """Lets a subclass be written with a type in brackets."""

        __slots__ = ()
        __class_getitem__ = classmethod(GenericAlias)
