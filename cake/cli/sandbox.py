"""`cake sandbox build`: make the Docker backend's default image."""

import click

from cake.cli.terminal import say


@click.group("sandbox")
def sandbox_command() -> None:
    """Look after the Docker backend."""


@sandbox_command.command()
@click.option("--base", metavar="IMAGE", help="Build on this image, such as node:22 or rust:1.")
def build(base: str | None) -> None:
    """Build the image that --sandbox-backend docker runs by default."""
    from cake.core.sandbox.backends.docker.engine import Engine
    from cake.core.sandbox.backends.docker.image import build_image

    engine = Engine()
    with engine.api:
        click.echo(build_image(engine, base, say).name)
