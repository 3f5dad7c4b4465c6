"""A tool declares its arguments as a pydantic model, and gets their schema and their checks.

    class GreetArgs(Arguments):
        name: str = Field(description="Who to greet.", max_length=80)
        times: int = 1

    class Greet(TypedTool[GreetArgs]):
        arguments = GreetArgs

`builtin.py` lists the tools that the model is offered.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from cake.core.gate.tool import Tool
from cake.errors import ToolError
from cake.text import one_line

_MAX_UNKNOWN_NAMED = 5


class Arguments(BaseModel):
    model_config = ConfigDict(
        extra="forbid",  # Ignoring a `cwd` would run the call somewhere else.
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        str_min_length=0,  # With any bound, pydantic also refuses text that UTF-8 cannot hold.
    )


Model = TypeVar("Model", bound=Arguments)


class TypedTool(Tool[Model]):
    arguments: type[Model]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "arguments" in vars(cls):
            schema = cls.arguments.model_json_schema()
            cls.parameters = _compact(schema, schema.get("$defs", {}))

    def parse(self, arguments: dict[str, Any]) -> Model:
        try:
            return self.arguments.model_validate(_repair(arguments, self.parameters))
        except ValidationError as error:
            raise ToolError(_explain(error.errors(), self.parameters)) from error

    def as_used(self, arguments: dict[str, Any], args: Model) -> dict[str, Any]:
        used = args.model_dump(include=set(arguments))
        return arguments | {name: each for name, each in used.items() if each != arguments[name]}


def _compact(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Only the keywords that every provider accepts, since each request pays for them."""
    if "anyOf" in schema:
        (required_form,) = (each for each in schema["anyOf"] if each != {"type": "null"})
        schema = required_form | schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    result = {"type": schema["type"]}
    if "items" in schema:
        result["items"] = _compact(schema["items"], definitions)
    if "properties" in schema:
        fields = schema["properties"].items()
        result["properties"] = {name: _compact(field, definitions) for name, field in fields}
        result["required"] = schema.get("required", [])
    return result | {key: schema[key] for key in ("enum", "description") if key in schema}


def _repair(value: Any, schema: dict[str, Any]) -> Any:
    """Models often quote a number or a whole list, or send null for an argument left out."""
    kind = schema.get("type", "string")
    if isinstance(value, str) and kind != "string":
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, float) and kind == "integer" and value.is_integer():
        return int(value)
    if isinstance(value, list) and kind == "array":
        return [_repair(each, schema["items"]) for each in value]
    if isinstance(value, dict) and kind == "object":
        return {
            name: _repair(each, schema["properties"].get(name, {}))
            for name, each in value.items()
            if each is not None
        }
    return value


def _explain(errors: list[ErrorDetails], schema: dict[str, Any]) -> str:
    """Wrong names come first, as they may be the cause of the rest."""
    misnamed = [error for error in errors if error["type"] in ("extra_forbidden", "missing")]
    if not misnamed:
        place = errors[0]["loc"]
        return f"`{_name(place)}` {_fault(errors[0], _schema_at(place, schema))}"
    parent = min((error["loc"][:-1] for error in misnamed), key=len)
    unknown, missing = (
        [_name(each["loc"]) for each in misnamed if (each["type"], each["loc"][:-1]) == wanted]
        for wanted in (("extra_forbidden", parent), ("missing", parent))
    )
    faults = [f"`{name}` is unknown" for name in unknown[:_MAX_UNKNOWN_NAMED]]
    faults += [f"`{name}` is missing" for name in missing]
    schema = _schema_at(parent, schema)
    known = (n if n in schema["required"] else f"{n} (optional)" for n in schema["properties"])
    return f"{', '.join(faults)}. The arguments are: {', '.join(known)}"


def _fault(error: ErrorDetails, schema: dict[str, Any]) -> str:
    given, context = error["input"], error.get("ctx", {})
    unit = "characters" if isinstance(given, str) else "items"
    match error["type"]:
        case "string_unicode":
            return "holds half of a surrogate pair; send valid text"
        case "too_short" | "string_too_short" if not given:
            return "must not be empty"
        case "too_long" | "string_too_long":
            return f"must be at most {context['max_length']:,} {unit}, not {len(given):,}"
        case "greater_than_equal":
            return f"must be at least {context['ge']:,}, not {given:,}"
        case "value_error":
            return str(context["error"])
        case kind if kind.endswith("_type") or kind == "finite_number":
            shown = one_line(json.dumps(given, ensure_ascii=False), 60)
            return f"must be a JSON {schema['type']}, not {shown}"
    return f"is not valid: {error['msg']}"


def _name(place: Sequence[int | str]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{one_line(step, 40)}" for step in place)
    return "".join(steps).removeprefix(".") or "arguments"


def _schema_at(place: Sequence[int | str], schema: dict[str, Any]) -> dict[str, Any]:
    for step in place:
        schema = schema["items"] if isinstance(step, int) else schema["properties"][step]
    return schema
