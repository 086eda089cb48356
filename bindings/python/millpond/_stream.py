"""A stream of steps, and following one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from . import _native
from ._arguments import Time, choice, integer, step_or_none, text, time_limit
from ._scope import Scope
from ._step import Step
from ._writer import Writer

if TYPE_CHECKING:
    from ._store import Store


class Stream:
    """Numbered steps, from `Store.stream`.

    Like a dict, it is indexed by step number, and `in`, `len` and iteration go by the committed numbers.
    Unlike one, it is true even when it is empty.
    """

    def __init__(self, native: _native.Stream, store: Store, name: str) -> None:
        self._native = native
        self._store = store
        self._name = name

    @property
    def name(self) -> str:
        """Its name in the store."""
        return self._name

    @property
    def store(self) -> Store:
        """The store that it came from."""
        return self._store

    @property
    def options(self) -> dict[str, Any]:
        """The stored `keep`, `drain` and `priority`, as `Store.stream` takes them."""
        keep, lazy, priority = self._native.options()
        return {"keep": keep or "all", "drain": "lazy" if lazy else "eager", "priority": priority}

    def write(self, number: SupportsIndex, *, partial: bool = False) -> Writer:
        """Begin a step. Collective.

        Args:
            partial: Commit without members that die, if all members say so. `Step.missing` names them,
                and `resume` passes over a step that lacks any.

        Raises:
            Exists: The step exists, or the stream has `keep` and a higher step.
            Error: An earlier step or drain failed, and that was not reported yet.
        """
        number = integer("a step number", number)
        return Writer(self._native.write(number, bool(partial)), self, number, Scope())

    def due(self) -> bool:
        """Whether to write a checkpoint now, by what the last ones cost and the setting `mtbf`.

        It is true until one has been measured. Collective, and cheap: every member calls it equally often,
        and gets the same answers.
        """
        return self._native.due()

    def rewind(self, number: SupportsIndex) -> None:
        """Drop the steps above `number`; -1 empties the stream. Collective."""
        self._native.rewind(step_or_none("the step to rewind to", number))

    def finish(self) -> None:
        """Tell followers that no more steps will come."""
        self._native.finish()

    def steps(self) -> list[int]:
        """The numbers of the committed steps, ascending."""
        return self._native.steps()

    def latest(self) -> Step | None:
        """The highest committed step, or None."""
        return self._wrap(self._native.latest())

    def resume(self) -> Step | None:
        """The highest whole step, the same on every rank, or None. Collective.

        It warns of committed steps that were lost. The step is released at this stream's next write.
        """
        return self._wrap(self._native.resume())

    def follow(
        self,
        after: SupportsIndex | None = None,
        name: str | None = None,
        skip: bool = False,
        until: Literal["close", "finish"] = "close",
        timeout: Time | None = None,
    ) -> Follower:
        """Iterate over every step once, in commit order, waiting for those to come.

        It may start before the writer. From this call on it holds back `keep`, unless `skip`.

        Args:
            after: Leave out the steps up to this number.
            name: Keeps the follower's place across restarts, until `unfollow`.
            skip: Pass over steps that are gone, which otherwise raise `NotFound`.
            until: "close" ends at `finish()` or the writers' clean close, "finish" only at the former.
            timeout: The longest wait for one step. After `Timeout` the follower can go on.
        """
        native = self._native.follow(
            None if after is None else step_or_none("after", after),
            None if name is None else text("a follower's name", name),
            bool(skip),
            choice("until", until, ("close", "finish")) == 1,
            time_limit(timeout),
        )
        return Follower(native, self)

    def unfollow(self, name: str) -> None:
        """Forget a named follower or claimant, so that it no longer holds back `keep`."""
        self._native.unfollow(text("a follower's name", name))

    def __getitem__(self, number: SupportsIndex) -> Step:
        return Step(self._native.step(integer("a step number", number)), self)

    def __contains__(self, number: object) -> bool:
        return number in self.steps()

    def __iter__(self) -> Iterator[int]:
        return iter(self.steps())

    def __reversed__(self) -> Iterator[int]:
        return reversed(self.steps())

    def __len__(self) -> int:
        return len(self.steps())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<millpond.Stream {self._name!r} of {str(self._store.path)!r}>"

    def _wrap(self, native: _native.Step | None) -> Step | None:
        return None if native is None else Step(native, self)


class Follower(Iterator[Step]):
    """The iterator from `Stream.follow`. It raises `WriterLost` if the writers die and no retry comes."""

    def __init__(self, native: _native.Follower, stream: Stream) -> None:
        self._native = native
        self._stream = stream

    def close(self) -> None:
        """Stop following. Dropping the follower does the same."""
        self._native.close()

    def __next__(self) -> Step:
        native = self._native.next_step()
        if native is None:
            raise StopIteration
        return Step(native, self._stream)

    def __enter__(self) -> Follower:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<millpond.Follower of {self._stream.name!r}>"
