"""Declare a tool's arguments once, as a NamedTuple, and get their schema and their validation.

    class GreetArgs(NamedTuple):
        name: Annotated[str, Arg("Who to greet.", most=80)]
        times: int = 1

    class Greet(TypedTool[GreetArgs]):
        arguments = GreetArgs

A field is a `str`, `int`, `float`, `bool`, another NamedTuple, or a `tuple[X, ...]` of those. One
with a default is optional. A pydantic model would cost each tool milliseconds at start-up.
"""

import json
import math
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, cast, get_args, get_origin

from cake.core.gate.tool import Args, Tool
from cake.errors import ToolError
from cake.text import one_line

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Arg(NamedTuple):
    description: str = ""
    least: int | None = None
    """The smallest number, or the fewest characters or items."""
    most: int | None = None


class TypedTool(Tool[Args]):
    arguments: type[Args]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "arguments" in vars(cls):
            cls.parameters = schema(cls.arguments)

    def parse(self, arguments: dict[str, Any]) -> Args:
        return cast(Args, _check(self.arguments, arguments, ""))

    def as_used(self, arguments: dict[str, Any], args: Args) -> dict[str, Any]:
        used = {name: each for name, each in _plain(args).items() if name in arguments}
        return arguments | {name: each for name, each in used.items() if each != arguments[name]}


def _plain(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {name: _plain(each) for name, each in value._asdict().items()}
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def schema(hint: Any) -> dict[str, Any]:
    kind, arg = _unwrap(hint)
    result: dict[str, Any]
    if kind in _SCALARS:
        result = {"type": _SCALARS[kind]}
    elif get_origin(kind) is tuple:
        result = {"type": "array", "items": schema(get_args(kind)[0])}
    else:
        result = {
            "type": "object",
            "properties": {name: schema(field) for name, field in kind.__annotations__.items()},
            "required": [name for name in kind._fields if name not in kind._field_defaults],
        }
    return result | {"description": arg.description} if arg.description else result


def _unwrap(hint: Any) -> tuple[Any, Arg]:
    kind, arg = get_args(hint) if get_origin(hint) is Annotated else (hint, Arg())
    if isinstance(kind, UnionType):
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    return kind, arg


def _check(hint: Any, value: Any, name: str) -> Any:
    kind, arg = _unwrap(hint)
    if kind is not str and isinstance(value, str):
        # Models often quote a number or a whole list. The meaning is plain, so take it.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if kind is str and isinstance(value, str):
        _check_range(len(value), arg, name, " characters")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ToolError(f"`{name}` holds half of a surrogate pair; send valid text") from error
        return value
    if kind is bool and isinstance(value, bool):
        return value
    if kind in (int, float) and _is_number(value) and (kind is float or value == int(value)):
        _check_range(value, arg, name, "")
        return kind(value)
    if get_origin(kind) is tuple and isinstance(value, list):
        _check_range(len(value), arg, name, " items")
        item = get_args(kind)[0]
        return tuple(_check(item, each, f"{name}[{at}]") for at, each in enumerate(value))
    if hasattr(kind, "_fields") and isinstance(value, dict):
        return _check_fields(kind, value, f"{name}." if name else "")
    given = one_line(json.dumps(value, ensure_ascii=False), 60)
    raise ToolError(f"`{name or 'arguments'}` must be a JSON {schema(kind)['type']}, not {given}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63 and math.isfinite(value)


def _check_fields(kind: Any, value: dict[str, Any], prefix: str) -> Any:
    given = {name: each for name, each in value.items() if each is not None}
    optional = kind._field_defaults
    # An unknown argument is never dropped: ignoring a `cwd` would run the call somewhere else.
    faults = [f"`{prefix}{one_line(n, 40)}` is unknown" for n in given if n not in kind._fields][:5]
    faults += [f"`{prefix}{n}` is missing" for n in kind._fields if n not in given | optional]
    if faults:
        known = ", ".join(name + " (optional)" * (name in optional) for name in kind._fields)
        raise ToolError(f"{', '.join(faults)}. The arguments are: {known}")
    hints = kind.__annotations__
    return kind(**{name: _check(hints[name], each, prefix + name) for name, each in given.items()})


def _check_range(size: float, arg: Arg, name: str, unit: str) -> None:
    if unit and arg.least and not size:
        raise ToolError(f"`{name}` must not be empty")
    if arg.least is not None and size < arg.least:
        raise ToolError(f"`{name}` must be at least {arg.least:,}{unit}, not {size:,}")
    if arg.most is not None and size > arg.most:
        raise ToolError(f"`{name}` must be at most {arg.most:,}{unit}, not {size:,}")
