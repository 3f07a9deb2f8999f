"""The exceptions. Each also fits the built-in one that a caller would catch."""

from . import _core


class Error(Exception):
    """The base of Tensorferry's exceptions."""

    code: str = "UNKNOWN"
    """The status code, such as "FAILED_PRECONDITION"."""
    may_have_arrived: bool = False
    """After a failed send: false if sending again cannot deliver the message twice."""


class InvalidArgument(Error, ValueError):
    """A bad name, option or tensor, or a destination that does not fit its message."""

    code = "INVALID_ARGUMENT"


class NotFound(Error, LookupError):
    """There is no such device, layer, version or tensor, or no worker matches a filter."""

    code = "NOT_FOUND"


class FailedPrecondition(Error):
    """The call does not fit the state of things, as when memory has changed that must not."""

    code = "FAILED_PRECONDITION"


class DeadlineExceeded(Error, TimeoutError):
    """The timeout passed. The message says what was being waited for."""

    code = "DEADLINE_EXCEEDED"


class StillPending(DeadlineExceeded):
    """Only a wait for a future ran out. The transfer goes on, and its tensors are still in use."""


class Unavailable(Error, ConnectionError):
    """The peer died, froze, left or cannot be reached."""

    code = "UNAVAILABLE"


class Cancelled(Error):
    """This side cancelled, left or stopped."""

    code = "CANCELLED"


class Aborted(Error):
    """The other side gave up, or the step, session, lease or version is over."""

    code = "ABORTED"


class ResourceExhausted(Error, MemoryError):
    """Memory could not be allocated or registered."""

    code = "RESOURCE_EXHAUSTED"


class EndOfStream(Error, EOFError):
    """The source has ended the stream."""

    code = "OUT_OF_RANGE"
    source: str = ""
    """The worker that ended it."""


# Direct subclasses only: `StillPending` shares its parent's code, and only `Future` raises it.
_core.set_error_types({kind.code: kind for kind in [Error, *Error.__subclasses__()]})
