"""Reads what a toolbox program says about itself, in JSON or as text."""

import json
import re
from typing import Any, NamedTuple

DEFAULT_TIMEOUT, MAX_TIMEOUT = 60, 86_400
_TYPES = ("string", "number", "integer", "boolean")


class Description(NamedTuple):
    name: str
    text: str
    parameters: dict[str, Any]
    takes_json: bool
    timeout: int = DEFAULT_TIMEOUT
    sandboxed: bool = False


def parse_description(output: str) -> Description:
    """Raises `ValueError` saying what is wrong."""
    try:
        document = json.loads(output)
        json.dumps(document, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        if output.lstrip().startswith("{"):
            raise ValueError(f"its description is not valid JSON: {error}") from error
        description = _from_text(output)
    else:
        description = _from_json(document)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,60}", description.name):
        raise ValueError("it needs a name of 1 to 60 letters, digits, _ and -")
    return description


def _from_json(document: object) -> Description:
    if not isinstance(document, dict):
        raise ValueError("its description must be a JSON object")
    fields = {key: value for key, value in document.items() if value is not None}
    name, text = fields.get("name", ""), fields.get("description", "")
    timeout, sandboxed = fields.get("timeout", DEFAULT_TIMEOUT), fields.get("sandboxed", False)
    if not isinstance(name, str) or not isinstance(text, str):
        raise ValueError('"name" and "description" must be strings')
    if type(timeout) is not int or timeout < 1:
        raise ValueError('"timeout" must be a whole number of seconds above 0')
    if not isinstance(sandboxed, bool):
        raise ValueError('"sandboxed" must be true or false')
    if "inputSchema" in fields:
        parameters = _checked_schema(fields["inputSchema"])
    else:
        parameters = _schema(fields.get("args", {}))
    return Description(name, text, parameters, True, min(timeout, MAX_TIMEOUT), sandboxed)


def _from_text(output: str) -> Description:
    name, sandboxed, lines = "", False, []
    arguments: dict[str, list[str]] = {}
    for line in filter(str.strip, output.split("\n")):
        key, colon, value = (part.strip() for part in line.partition(":"))
        if not colon or not key:
            raise ValueError(f"the line {line[:80]!r} of its description is not `key: value`")
        if key == "name":
            name = value
        elif key == "description":
            lines.append(value)
        elif key == "sandboxed" and value in ("true", "false"):
            sandboxed = value == "true"
        elif key in arguments:
            raise ValueError(f"it describes the parameter {key!r} twice")
        else:
            arguments[key] = [*value.split(None, 1), "", ""][:2]
    return Description(name, "\n".join(lines), _schema(arguments), False, sandboxed=sandboxed)


def _schema(arguments: object) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise ValueError('"args" must be an object')
    properties, required = {}, []
    for name, pair in arguments.items():
        if not isinstance(pair, list) or [type(part) for part in pair] != [str, str]:
            raise ValueError(f'the parameter {name!r} must be ["type", "description"]')
        if (kind := pair[0].removesuffix("?")) not in _TYPES:
            raise ValueError(f"the type of {name!r} must be one of {', '.join(_TYPES)}")
        properties[name] = {"type": kind, "description": pair[1]}
        required += [name] if kind == pair[0] else []
    return {"type": "object", "properties": properties, "required": required}


def _checked_schema(schema: object) -> dict[str, Any]:
    from jsonschema import Draft202012Validator, SchemaError

    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError('"inputSchema" must describe an object')
    try:
        Draft202012Validator.check_schema(schema)
    except (SchemaError, RecursionError) as error:
        problem = error.message if isinstance(error, SchemaError) else "it is nested too deeply"
        raise ValueError(f'"inputSchema" is not a valid schema: {problem}') from error
    return {"type": "object"} | schema
