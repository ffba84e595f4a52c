"""`torch` for the modules that the command's --help reads: it is imported when one of its names is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]


class _Torch:
    def __getattr__(self, name: str) -> Any:
        module = import_module("torch")
        vars(self).update(vars(module))  # so that no later use comes here, not even one that torch.compile traces
        return getattr(module, name)


if TYPE_CHECKING:
    import torch
else:
    torch = _Torch()
