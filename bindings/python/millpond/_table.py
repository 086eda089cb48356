"""Ordered tables and their indexes."""

from __future__ import annotations

import enum
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from . import _native
from ._arguments import RANK_MAX, integer, setting, text
from ._errors import Invalid
from ._records import Key, KeyType, Value, key_columns, named_type, type_text, value_rows

if TYPE_CHECKING:
    from ._store import Store
    from ._transaction import Transaction

_T = TypeVar("_T")


class _Expect(enum.Enum):
    ANYTHING = enum.auto()


@dataclass(frozen=True)
class Unique:
    """Declares an index in which no two records have one key: `indexes={"serial": Unique(int)}`."""

    key: KeyType


@dataclass(frozen=True)
class Range:
    """One range of a table's records, from `Table.stats`."""

    server: str | None
    """The id of the server that answers for it, or None if the table is read from the directory."""
    node: str | None
    count: int
    min: Key | None
    max: Key | None


class Table:
    """Records in the order of their keys, from `Store.table` or `Transaction.table`.

    Each call on one key takes effect at one moment, and a write is on `copies` nodes when it returns.
    A bad argument raises `Invalid` and changes nothing.
    """

    def __init__(
        self, native: _native.Table, store: Store, name: str, transaction: Transaction | None = None
    ) -> None:
        self._native = native
        self._store = store
        self._name = name
        self._transaction = transaction

    @property
    def name(self) -> str:
        """Its name in the store."""
        return self._name

    @property
    def store(self) -> Store:
        """The store that it came from."""
        return self._store

    @property
    def key_type(self) -> str | tuple[str, ...]:
        """Such as "int64" or ("str", "float32"), which `Store.table` takes too."""
        return named_type(self._native.key_type())

    @property
    def indexes(self) -> dict[str, Index]:
        """By name, in the order in which they were added."""
        return {name: self.index(name) for name in self._native.indexes()}

    def put(
        self,
        key: Key,
        value: Value,
        *,
        index: Mapping[str, Key] | None = None,
        expect: Value | None = _Expect.ANYTHING,
    ) -> None:
        """Store a record, in place of any with this key and of its index entries.

        Args:
            value: Bytes, or anything with a buffer, of up to 64 MiB.
            index: The record's key in some of the indexes. It is in no other.
            expect: The value that the record must have, or None if it must be absent.

        Raises:
            Conflict: The record is not as expected, or another has one of its keys in a unique index.
        """
        check = expect is not _Expect.ANYTHING
        self._native.put(key, value, _by_index("index", index), check, expect if check else None)

    def put_many(
        self,
        keys: Iterable[Key],
        values: Iterable[Value],
        *,
        index: Mapping[str, Iterable[Key]] | None = None,
    ) -> None:
        """Store many records, each one whole. Of equal keys the last wins.

        After an error other than `Invalid`, some may have been stored.

        Args:
            keys: A list or an array. A 2-D or structured array has a tuple in each row.
            values: A list, or an array with a record's bytes in each row.
            index: For some of the indexes, a key for each record, in the same forms as `keys`.
        """
        columns = [
            (name, key_columns(f'the keys for the index "{name}"', own))
            for name, own in _by_index("index", index)
        ]
        self._native.put_many(key_columns("keys", keys), value_rows(values), columns)

    def get(self, key: Key) -> bytes | None:
        """The record's value, or None if it is absent."""
        return self._native.get(key)

    def get_many(self, keys: Iterable[Key]) -> list[bytes | None]:
        """What `get` gives for each key of a list or an array."""
        return self._native.get_many(key_columns("keys", keys))

    def delete(self, key: Key) -> None:
        """Remove a record from the table and its indexes. An absent one is no error."""
        self._native.delete(key)

    def delete_many(self, keys: Iterable[Key]) -> None:
        """Do `delete` for each key of a list or an array."""
        self._native.delete_many(key_columns("keys", keys))

    def scan(
        self,
        start: Key | None = None,
        stop: Key | None = None,
        reverse: bool = False,
        limit: SupportsIndex | None = None,
    ) -> Iterator[tuple[Key, bytes]]:
        """Iterate over the keys and values with `start <= key < stop`, fetching them as it goes.

        It is no snapshot, but gives every record that does not change meanwhile. A bound that is a tuple
        may lack its last fields. `reverse` gives the same records from the highest down.
        """
        return self._native.scan(_bounds(start, stop, reverse, limit), self)

    def first(self) -> tuple[Key, bytes] | None:
        """The lowest key with its value, or None."""
        return self._native.first()

    def last(self) -> tuple[Key, bytes] | None:
        """The highest key with its value, or None."""
        return self._native.last()

    def next(self, key: Key) -> tuple[Key, bytes] | None:
        """The lowest key above this one with its value, or None."""
        return self._native.next(key)

    def prev(self, key: Key) -> tuple[Key, bytes] | None:
        """The highest key below this one with its value, or None."""
        return self._native.prev(key)

    def floor(self, key: Key) -> tuple[Key, bytes] | None:
        """The record with this key, or else the one before it, or None."""
        return self._native.floor(key)

    def index(self, name: str) -> Index:
        """The index `name`, or `NotFound`."""
        return Index(self._native.index(text("an index's name", name)), self, name)

    def add_index(self, name: str, key: KeyType, unique: bool = False) -> Index:
        """Add an index, unless there is just such a one. Records come into it by `put` or `Index.add`."""
        native = self._native.add_index(text("an index's name", name), type_text(key), bool(unique))
        return Index(native, self, name)

    def stats(self) -> list[Range]:
        """The ranges, in the order of their keys. The servers read every record to count them."""
        return [Range(*found) for found in self._native.stats()]

    def __repr__(self) -> str:
        where = "" if self._transaction is None else ", in a transaction"
        return f"<millpond.Table {self._name!r} of {str(self._store.path)!r}{where}>"


class Index:
    """Finds a table's records by another key, from `Table.index`. A record has at most one key in it."""

    def __init__(self, native: _native.Index, table: Table, name: str) -> None:
        self._native = native
        self._table = table
        self._name = name

    @property
    def name(self) -> str:
        """Its name in the table."""
        return self._name

    @property
    def key_type(self) -> str | tuple[str, ...]:
        """As `Table.key_type`."""
        return named_type(self._native.key_type())

    @property
    def unique(self) -> bool:
        """Whether no two records may have one key in it."""
        return self._native.unique()

    def scan(
        self,
        start: Key | None = None,
        stop: Key | None = None,
        reverse: bool = False,
        limit: SupportsIndex | None = None,
    ) -> Iterator[tuple[Key, Key, bytes]]:
        """As `Table.scan`, by index key and then by key. It gives the index key, the key and the value."""
        return self._native.scan(_bounds(start, stop, reverse, limit), self)

    def box(self, low: Key, high: Key) -> Iterator[tuple[Key, Key, bytes]]:
        """As `scan`, for the index keys with `low[i] <= key[i] < high[i]` in every field."""
        return self._native.within(low, high, self)

    def add(self, key: Key, index_key: Key) -> None:
        """Give a record this index key, in place of any that it has.

        Raises:
            NotFound: There is no such record.
            Conflict: The index is unique, and another record has `index_key`.
        """
        self.add_many([key], [index_key])

    def add_many(self, keys: Iterable[Key], index_keys: Iterable[Key]) -> None:
        """Do `add` for lists or arrays. If some records are absent, the others still get their keys."""
        records, own = key_columns("keys", keys), key_columns("index_keys", index_keys)
        if records.length != own.length:
            raise Invalid(
                f'cannot give {records.length} records {own.length} keys of the index "{self._name}"'
            )
        self._native.add_many(records, own)

    def __repr__(self) -> str:
        return f"<millpond.Index {self._name!r} of the table {self._table.name!r}>"


def declaration(
    key: KeyType | None,
    indexes: Mapping[str, KeyType | Unique] | None,
    splits: Iterable[Key] | None,
    range_size: int | str | None,
    servers: SupportsIndex | None,
    engine: str | None,
) -> _native._Declaration:
    """The arguments of `Store.table`, for the native half."""
    return (
        None if key is None else type_text(key),
        [
            (name, type_text(kind.key), True) if isinstance(kind, Unique) else (name, type_text(kind), False)
            for name, kind in _by_index("indexes", indexes)
        ],
        None if splits is None else key_columns("splits", splits),
        None if range_size is None else setting("range_size", range_size),
        None if servers is None else integer("servers", servers, 1, RANK_MAX),
        None if engine is None else text("engine", engine),
    )


def _by_index(what: str, given: Mapping[str, _T] | None) -> list[tuple[str, _T]]:
    if given is None:
        return []
    if not isinstance(given, Mapping):
        raise Invalid(f"{what} must be a dict, by the names of indexes, not {reprlib.repr(given)}")
    return [(text("an index's name", name), item) for name, item in given.items()]


def _bounds(start: Key, stop: Key, reverse: bool, limit: Any) -> _native._Bounds:
    return start, stop, bool(reverse), None if limit is None else integer("limit", limit)
