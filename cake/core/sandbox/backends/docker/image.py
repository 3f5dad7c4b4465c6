"""Finds the image to run, and builds the default one."""

import hashlib
import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from docker.errors import APIError, NotFound

from cake.config.paths import shipped
from cake.core.sandbox.backends.docker.engine import Engine, engine_errors, error_text
from cake.errors import SandboxError
from cake.text import one_line

DEFAULT_IMAGE = "cake-sandbox:latest"
_RECIPE, _BASE = "cake.recipe", "cake.base"

ShowProgress = Callable[[str], None]


class DockerImage(NamedTuple):
    name: str
    id: str
    environment: dict[str, str]
    labels: dict[str, str]


def choose_image(engine: Engine, wanted: str | None, progress: ShowProgress) -> DockerImage:
    """A named image is never built or pulled."""
    image = _inspect(engine, DEFAULT_IMAGE if wanted is None else wanted)
    if wanted is not None:
        if not image:
            raise SandboxError(
                f"the Docker engine has no image {one_line(wanted, 200)}; "
                "check the name, or fetch it with `docker pull`"
            )
        return image
    if image and image.labels.get(_RECIPE) == _recipe()[1]:
        return image
    # A new Dockerfile goes onto the base that the user chose for the old one.
    return build_image(engine, image.labels.get(_BASE) if image else None, progress)


def build_image(engine: Engine, base: str | None, progress: ShowProgress) -> DockerImage:
    text, digest = _recipe()
    if base is None:
        base = re.findall(r"^ARG BASE=(\S+)", text.decode(), re.MULTILINE)[0]
    if not base or not base.isprintable() or " " in base or len(base) > 512:
        raise SandboxError(f"{one_line(base, 200)!r} is not an image name, such as node:22")
    progress(f"Building the Docker image {DEFAULT_IMAGE} from {base}.")
    with engine_errors(f"build {DEFAULT_IMAGE} from {base}"):
        steps = engine.api.build(
            fileobj=io.BytesIO(text),
            tag=DEFAULT_IMAGE,
            buildargs={"BASE": base},
            labels={_RECIPE: digest, _BASE: base},
            rm=True,
            forcerm=True,
            decode=True,
        )
        for step in steps:
            if "error" in step:
                raise SandboxError(
                    f"cannot build {DEFAULT_IMAGE} from {base}: {one_line(step['error'], 300)}. "
                    "Try `cake sandbox build --base IMAGE`, or run a ready one with --sandbox-image"
                )
            for line in _news(step):
                progress(f"  {one_line(line, 100)}")
    return choose_image(engine, DEFAULT_IMAGE, progress)


def _news(step: dict[str, Any]) -> list[str]:
    if step.get("status") in ("Pulling fs layer", "Pull complete"):
        return [f"{step.get('id')}: {step['status']}"]
    lines = step.get("stream", "").replace("\x1b[91m", "").replace("\x1b[0m", "").splitlines()
    noise = ("--->", "Removing intermediate")
    return [line for line in map(str.strip, lines) if line and not line.startswith(noise)]


def _recipe() -> tuple[bytes, str]:
    text = shipped("sandbox/Dockerfile").read_bytes()
    return text, hashlib.sha256(text).hexdigest()


def _inspect(engine: Engine, name: str) -> DockerImage | None:
    with engine_errors(f"look up the image {one_line(name, 200)!r}"):
        try:
            found = engine.api.inspect_image(name)
        except NotFound:
            return None
        except APIError as error:
            raise SandboxError(f"cannot use {one_line(name, 200)}: {error_text(error)}") from error
    config = found.get("Config") or {}
    pairs = (line.partition("=") for line in config.get("Env") or [])
    environment = {variable: value for variable, _, value in pairs}
    return DockerImage(name, found["Id"], environment, config.get("Labels") or {})
