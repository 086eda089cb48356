"""PyTorch's distributed checkpoints as steps of a stream.

`StorageWriter` and `StorageReader` plug into `torch.distributed.checkpoint`. `save` and `load` write and read
the same steps, and take less time.
"""

from ._load import StorageReader, load
from ._save import StorageWriter, save

__all__ = ["StorageReader", "StorageWriter", "load", "save"]
