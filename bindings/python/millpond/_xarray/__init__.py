"""The engine behind `xarray.open_dataset(DIR, engine="millpond", group=STREAM)`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

import xarray
from xarray.backends import BackendEntrypoint


class Engine(BackendEntrypoint):
    """Opens a stream as a lazy dataset with a leading `step` dimension."""

    description = "Open a stream of a Millpond store, live or drained"

    def open_dataset(
        self,
        filename_or_obj: str | os.PathLike[str],
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        steps: SupportsIndex | Iterable[SupportsIndex] | slice | None = None,
        # xarray passes these on. Variables have no attributes, so there is nothing to decode.
        mask_and_scale: Any = None,
        decode_times: Any = None,
        decode_timedelta: Any = None,
        decode_coords: Any = None,
        concat_characters: Any = None,
        use_cftime: Any = None,
    ) -> xarray.Dataset:
        # xarray imports every engine whenever it opens anything.
        from ._dataset import open_dataset

        dropped = [drop_variables] if isinstance(drop_variables, str) else drop_variables
        return open_dataset(filename_or_obj, group, steps, set(() if dropped is None else dropped))

    def guess_can_open(self, filename_or_obj: object) -> bool:
        if not isinstance(filename_or_obj, str | os.PathLike):
            return False
        return os.path.isfile(os.path.join(os.path.expanduser(filename_or_obj), ".millpond", "format"))
