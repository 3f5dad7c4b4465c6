"""Holds the final answer to the JSON Schema given with `--output-schema`."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator, SchemaError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from cake.agent.events import Said
from cake.agent.loop import Loop
from cake.errors import SchemaUnmet, SetupError
from cake.text import one_line, read_typed, unfence

_TRIES = 3


class AnswerSchema:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._schema = json.loads(read_typed(path))
            if not isinstance(self._schema, dict):
                raise SchemaError("it must be a JSON object")
            if not isinstance(self._schema.get("$schema", ""), str):
                raise SchemaError("$schema must be a string")
            dialect = validators.validator_for(self._schema, Draft202012Validator)
            dialect.check_schema(self._schema)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is not JSON: {error}") from error
        except SchemaError as error:
            raise SetupError(f"{path} is not a JSON Schema: {error.message}") from error
        # An empty registry, so that a `$ref` never makes cake fetch a URL.
        self._validator = dialect(self._schema, registry=Registry())

    async def obtain(self, loop: Loop) -> str:
        # Said for each try, since a compaction may have removed it.
        rule = advice = f"Your final answer must be JSON alone, meeting: {json.dumps(self._schema)}"
        for _ in range(_TRIES):
            loop.stream.emit(Said("developer", advice))
            answer = unfence(await loop.run())
            if not (fault := self.fault(answer)):
                return answer
            advice = f"That answer does not meet the schema: {fault}. {rule}"
        raise SchemaUnmet(f"the answer did not meet {self._path} in {_TRIES} tries: {fault}")

    def fault(self, answer: str) -> str:
        """What is wrong with `answer`, or nothing."""
        try:
            json.dumps(value := json.loads(answer), allow_nan=False)
            errors = list(self._validator.iter_errors(value))
        except (ValueError, RecursionError) as error:
            return f"it is not JSON ({error})"
        except Unresolvable as error:
            raise SetupError(f"{self._path} refers to {error.ref}; copy that into it") from error
        return "; ".join(f"{e.json_path}: {one_line(e.message, 200)}" for e in errors[:5])
