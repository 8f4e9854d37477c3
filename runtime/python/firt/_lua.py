"""Lua's functions and objects in Python, and the start and end of the one Lua state."""

import atexit
import gc
import os
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from firt import _bridge, _torch
from firt._bridge import Function


class Error(RuntimeError):
    """An error of fi or of a Lua script, with its message."""

    __module__ = "firt"


class GradientError(Error):
    """An input requires a gradient. Nothing has been run."""


def _describe(function: Function) -> str:
    return f"firt.{function.__qualname__}" if "__qualname__" in vars(function) else f"<Lua {host.tostring(function)}>"


def _pickle(function: Function) -> str:
    return vars(function).get("__qualname__") or repr(function)  # a name, which pickle looks up


# The type itself gets these, since before Python 3.12 a subclass would lose its quick way to be called.
for _name, _value in {
    "__doc__": "A Lua function. Keywords become a table, which follows the other arguments.",
    "__repr__": _describe,
    "__reduce__": _pickle,
}.items():
    setattr(Function, _name, _value)


def arrange(function: Function, values: tuple[Any, ...], keywords: tuple[str, ...]) -> tuple[Any, ...]:
    """The positional arguments of a call that names a parameter, or whose options do not come last."""
    arguments = values[: -len(keywords)]
    names, options = function._parameters, dict(zip(keywords, values[len(arguments) :], strict=True))
    if function._options_at < 0:
        return (arguments[0], options, *arguments[1:])
    placed = dict(enumerate(arguments))
    later = {name: options.pop(name) for name in function._later_options & options.keys()}
    given = [(name, options.pop(name)) for name in names if name in options]
    for name, table in ((names[function._options_at], options), (names[-1], later)):
        if table and name not in ("options", "tables"):
            raise TypeError(f"{function!r} got an unexpected keyword argument {next(iter(table))!r}")
        given += [(name, table)] if table else []
    for name, value in given:
        if placed.get(names.index(name)) is not None:
            raise TypeError(f"{function!r} got multiple values for argument {name!r}")
        placed[names.index(name)] = value
    return tuple(placed.get(at) for at in range(max(placed) + 1))


class Object(_bridge.Value):
    """A Lua object, or a table that has functions or a metatable.

    Its fields are attributes and items. Integers index it as a sequence, from 0. `with` closes it, as `<close>` does.
    """

    __module__ = "firt"
    __slots__ = ("__weakref__",)

    def __getattr__(self, name: str) -> Any:
        try:
            value = None if name.startswith("__") else _member(self, name)
        except Error as error:
            if "(did you mean" not in str(error) and " has no " not in str(error):
                raise
            raise AttributeError(*error.args) from None
        if value is None:
            raise AttributeError(f"the Lua object has no member {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        host.set(self, name, value)

    def __getitem__(self, key: str | int) -> Any:
        value = _member(self, _key(self, key))
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str | int, value: Any) -> None:
        host.set(self, _key(self, key), value)

    def __contains__(self, item: object) -> bool:
        return item in list(self)

    def __len__(self) -> int:
        return int(host.length(self))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """The items of an array, or else the keys."""
        return (self[at] for at in range(len(self))) if len(self) else iter(self.keys())

    def keys(self) -> list[str]:
        return [key for key in host.keys(self) if isinstance(key, str)]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.keys()]

    def __call__(self, *args: Any, **options: Any) -> Any:
        return host.call(self, *args, **options)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        host.close(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Object) and bool(host.address(self) == host.address(other))

    def __hash__(self) -> int:
        return hash(host.address(self))

    def __repr__(self) -> str:
        return str(host.tostring(self))


def _key(table: Object, key: str | int) -> str | int:
    return range(1, len(table) + 1)[key] if isinstance(key, int) else key


def _member(owner: Object, key: str | int) -> Any:
    value, is_method = host.get(owner, key)
    return partial(value, owner) if is_method else value


CLASSES: dict[str, type] = {"function": Function}


def require(name: str) -> Any:
    """The members of an embedded Lua module, whose functions are called at the least cost.

    Each must end soon, since Ctrl-C does not stop it. It must not keep a tensor that it is given, whose handle the next
    call reuses, nor a new one that it returns. It may keep a view of either. It must not change its table of keywords.
    """
    listed = _require(name)
    members = dict(zip(listed[::2], listed[1::2], strict=True))
    for member in members.values():
        if isinstance(member, Function):
            member._is_brief = True
    return SimpleNamespace(**members)


def _collect(phase: str, details: dict[str, int]) -> None:
    if phase == "stop" and details["generation"] == 2:
        _bridge.collect()


_require = _bridge.start(
    SimpleNamespace(
        **vars(_torch),
        Error=Error,
        GradientError=GradientError,
        arrange=arrange,
        class_named=lambda kind: CLASSES.get(kind, Object),
    )
)
host = require("fi.python.host")
host.run._is_brief = host.call._is_brief = host.get._is_brief = host.set._is_brief = False

gc.callbacks.append(_collect)
os.register_at_fork(before=_bridge.enter, after_in_parent=_bridge.leave, after_in_child=_bridge.leave_in_child)
atexit.register(_bridge.close)
