# The start of firt/__init__.pyi. The build adds the rest, from the annotations of the Lua module.
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from firt import flash_attn as flash_attn
from firt._lua import Error as Error
from firt._lua import Object as Object
from firt._register import register as register

version: str
__version__: str

def _require(name: str) -> Any: ...
def load(path: str | os.PathLike[str], *args: Any, **options: Any) -> Any: ...
