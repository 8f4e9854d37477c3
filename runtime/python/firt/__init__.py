"""Attention kernels for NVIDIA GPUs, on PyTorch's tensors.

Each function of the Lua module `fi` is here, with keywords for its options:

    out, lse = firt.attention(q, k, v, causal=True)

`firt.flash_attn` has FlashAttention-3's functions, and `firt.flash_mla` FlashMLA's. `firt.register()` offers fi to
transformers and to SDPA.
"""

import importlib as _importlib
import os as _os
from typing import Any as _Any

from firt import _api, _lua
from firt._lua import Error, Object
from firt._lua import require as _require

_members = _api.members()
_load_tensors = _members.pop("load")
globals().update(_members)

version = __version__ = _require("fi").version
__all__ = ["Error", "Object", "load", "version"]
__all__ += _members


def load(path: str | _os.PathLike[str], *args: _Any, **options: _Any) -> _Any:
    """Runs a script, if the path ends in .lua, with `args` as its `...`, and gives what it returns.

    Any other path is a file of tensors: .npy gives one, and safetensors gives them by name, and then the metadata.
    The keyword `device` says where they go.
    """
    reader = _lua.host.run if _os.fspath(path).endswith(".lua") else _load_tensors
    return reader(path, *args, **options)


def __getattr__(name: str) -> _Any:
    if name == "register":
        return _importlib.import_module("firt._register").register
    if name in ("flash_attn", "flash_mla"):
        return _importlib.import_module(f"firt.{name}")
    raise AttributeError(f"module 'firt' has no attribute {name!r}")
