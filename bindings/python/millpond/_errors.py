"""The exceptions. Their names are those of the library's error kinds."""


class Error(Exception):
    """The base of all of Millpond's errors."""

    step: int | None = None
    """The number of the step that the error is about, if it is about one."""

    # KeyError would put the message in quotes.
    __str__ = Exception.__str__


class Aborted(Error):
    """The step or transaction certainly did not commit."""


class Conflict(Error):
    """Something else holds what was asked for, such as a rank of the group, or a record has changed."""


class Exists(Error):
    """The step is there already; `Stream.rewind` makes way for it."""


class NotFound(Error, KeyError):
    """There is no such store, step, variable, table, index or file."""


class Full(Error):
    """The buffer or the directory has no room."""


class Timeout(Error, TimeoutError):
    """A wait took too long. The outcome is not known."""


class Corrupt(Error):
    """Stored bytes do not match their checksum, or are missing."""


class Unavailable(Error):
    """A server or the directory cannot be reached. The outcome is not known."""


class WriterLost(Error):
    """The writers of a followed stream died."""


class Denied(Error):
    """A permission is missing."""


class Invalid(Error, ValueError):
    """An argument, or the call itself, makes no sense."""


class InvalidIndex(Invalid, IndexError):
    """An index for which NumPy raises `IndexError`."""


_BY_KIND = {"Error": Error} | {kind.__name__: kind for kind in Error.__subclasses__()}
for _kind in _BY_KIND.values():
    _kind.__module__ = "millpond"


def from_native(kind: str, message: str, step: int | None) -> Error:
    error = _BY_KIND.get(kind, Error)(message)
    error.step = step
    return error
