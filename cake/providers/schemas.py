"""Fits a JSON Schema to what a provider can enforce. The caller still validates the reply."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from cake.providers.history import Json

_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
)
_NOT_AT_TOP = ("anyOf", "oneOf", "allOf", "$ref", "not", "enum")
_MAX_DEPTH = 4
"""References may lead in a circle."""


def for_openai(schema: Json) -> Json:
    """Strict mode takes only closed objects whose properties are all required."""
    strict = schema.get("type") == "object" and all(
        node.get("additionalProperties") is False
        and set(node.get("required", ())) == set(node.get("properties", ()))
        for node in _nodes(schema)
        if "properties" in node or node.get("type") == "object"
    )
    return {"name": "reply", "schema": schema, "strict": strict}


def for_anthropic(schema: Json) -> Json:
    fitted = deepcopy(schema)
    for node in _nodes(fitted):
        for bound in _BOUNDS:
            node.pop(bound, None)
        if "properties" in node:
            node.setdefault("additionalProperties", False)
        elif "anyOf" in node and node.get("type") == "object":
            del node["type"]  # An open object is refused, and the choices say the same.
    return fitted


def for_tool(schema: Json, root: Json | None = None, depth: int = 0) -> Json:
    """One plain object that takes all that `schema` does. The tool still checks its arguments.

    A choice at the top of one tool's schema makes Anthropic and OpenAI refuse every request.
    """
    if not any(key in schema for key in _NOT_AT_TOP):
        return schema
    root = root or schema
    plain = {key: value for key, value in schema.items() if key not in _NOT_AT_TOP}
    parts, required = [plain], _required(plain)
    for key in ("$ref", "allOf", "anyOf", "oneOf") if depth < _MAX_DEPTH else ():
        given = [_target(schema.get(key), root)] if key == "$ref" else schema.get(key)
        choices = [
            for_tool(each, root, depth + 1)
            for each in (given if isinstance(given, list) else ())
            if isinstance(each, dict)
        ]
        parts += choices
        for name in (name for choice in choices for name in _required(choice)):
            if key in ("$ref", "allOf") or all(name in _required(each) for each in choices):
                required.append(name)
    forms: dict[str, list[Json]] = {}
    for part in parts:
        properties = part.get("properties")
        for name, form in properties.items() if isinstance(properties, dict) else ():
            # What the top says of a property holds for every choice.
            known = forms.setdefault(name, [])
            if form not in known and (part is plain or name not in plain.get("properties", ())):
                known.append(form)
    merged = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    plain |= {"type": "object", "properties": merged, "required": [*dict.fromkeys(required)]}
    if groups := {" and ".join(_required(part)) for part in parts[1:]} - {""}:
        hint = f"Arguments that go together: {'; '.join(sorted(groups))}."
        plain["description"] = f"{plain.get('description', '')} {hint}".strip()
    return plain


def _required(schema: Json) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _target(reference: object, root: Any) -> Any:
    for key in str(reference).removeprefix("#/").split("/"):
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _nodes(schema: Any) -> Iterator[Json]:
    if isinstance(schema, list):
        for child in schema:
            yield from _nodes(child)
    elif isinstance(schema, dict):
        yield schema
        for key in ("properties", "$defs", "definitions"):
            yield from _nodes(list(schema.get(key, {}).values()))
        for key in ("items", "prefixItems", "anyOf", "allOf", "oneOf"):
            yield from _nodes(schema.get(key))
