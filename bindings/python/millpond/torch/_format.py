"""How a state dict lies in a step. docs/pytorch.md describes it."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from .. import _native
from .._errors import Corrupt, Invalid
from .._step import Step

VERSION_ATTRIBUTE = "millpond.torch"
VERSION = 1
INDEX = "millpond.torch.index"
# The index's type for what is no tensor.
BYTES = "bytes"

_NAME_BYTES_MAX = 240
_DIGEST_DIGITS = 32
# What would make a group or be refused, and the first character of a reserved name.
_ESCAPED = re.compile(r"[%/\\\0]|^(?=\.*\Z|zarr\.json\Z|\.millpond\Z|millpond\.torch\.index\Z).", re.DOTALL)
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_ELEMENT_TYPES = frozenset(getattr(torch, name) for name in _native.element_types())


def variable_name(key: str) -> str:
    name = _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", key) or "%"
    encoded = name.encode()
    if len(encoded) <= _NAME_BYTES_MAX:
        return name
    head = encoded[: _NAME_BYTES_MAX - _DIGEST_DIGITS - 2].decode(errors="ignore")
    return f"{head}%%{hashlib.sha256(encoded).hexdigest()[:_DIGEST_DIGITS]}"


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """A type that Millpond lacks, such as float8, is stored as its bits."""
    if tensor.dtype in _ELEMENT_TYPES:
        return tensor
    if tensor.is_quantized:
        raise Invalid(f"a tensor of {tensor.dtype} cannot be stored; give its int_repr() and its scales")
    return tensor.detach().view(_UNSIGNED[tensor.dtype.itemsize])


def index_line(key: str, dtype: torch.dtype | None, path: object) -> bytes:
    # Another planner's data may be anything.
    if not (isinstance(path, tuple) and all(isinstance(part, str | int) for part in path)):
        path = None
    kind = BYTES if dtype is None else str(dtype).removeprefix("torch.")
    return json.dumps({"key": key, "type": kind, "path": path}).encode() + b"\n"


def read_metadata(step: Step) -> Metadata:
    """Each tensor appears as one chunk, since a step serves any box whatever the shards were."""
    title = f'step {step.number} of "{step._stream.name}"'
    version = step.attrs.get(VERSION_ATTRIBUTE)
    if version is None:
        raise Invalid(f"{title} was not saved by millpond.torch; read its variables by name")
    if version != VERSION:
        raise Invalid(f"{title} is a checkpoint of format {version}, and this Millpond reads {VERSION}")
    if step.missing:
        raise Invalid(
            f"{title} is no whole checkpoint: it lacks {list(step.missing)}; load what resume() gives"
        )
    items: dict[str, Any] = {}
    paths = {}
    for line in step[INDEX].read().tobytes().splitlines():
        try:
            entry = json.loads(line)
            key, kind, path = entry["key"], entry["type"], entry["path"]
        except (KeyError, TypeError, ValueError) as error:
            raise Corrupt(f"{title} has a malformed {INDEX}: {error!r}") from None
        if path is not None:
            paths[key] = tuple(path)
        if kind == BYTES:
            items[key] = BytesStorageMetadata()
            continue
        dtype = getattr(torch, kind, None)
        if not isinstance(dtype, torch.dtype):
            raise Invalid(f"{key!r} of {title} has the type {kind}, which PyTorch {torch.__version__} lacks")
        size = torch.Size(step[variable_name(key)].shape)
        whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        items[key] = TensorStorageMetadata(TensorProperties(dtype), size, [whole])
    return Metadata(items, planner_data=paths or None)
