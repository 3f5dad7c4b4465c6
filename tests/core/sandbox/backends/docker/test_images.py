import os
import sys

import pytest
from click.testing import CliRunner

from cake.cli.sandbox import sandbox_command
from cake.core.sandbox.backends.docker import boot, image
from cake.errors import SandboxError
from tests.support.docker import require_image


@pytest.fixture
def recipe(tag, tmp_path, monkeypatch):
    """The shipped Dockerfile on the test image, built under this test's own name."""
    text = image.shipped("sandbox/Dockerfile").read_text()
    file = tmp_path / "Dockerfile"
    file.write_text(text.replace("ARG BASE=", f"ARG BASE={require_image()}\n# "))
    monkeypatch.setattr(image, "shipped", lambda _: file)
    monkeypatch.setattr(image, "DEFAULT_IMAGE", tag)
    return file


async def test_the_default_image_is_built_once_with_progress(box, engine, recipe):
    heard = []
    await box.open(image=None, call={"progress": heard.append})
    assert "Building" in heard[0] and any("Step" in line for line in heard)
    await box.ok("git status")
    await box.close()
    image.choose_image(engine, None, pytest.fail)


def test_a_chosen_base_outlasts_a_new_dockerfile(engine, recipe, tag):
    base = engine.api.inspect_image(require_image())["Id"]
    recipe.write_text("ARG BASE=NOT/AN/IMAGE\nFROM ${BASE}\n")
    result = CliRunner().invoke(sandbox_command, ["build", "--base", base], catch_exceptions=False)
    assert result.stdout == f"{tag}\n"
    recipe.write_text(recipe.read_text() + "ENV NEWER=1\n")
    assert image.choose_image(engine, None, print).environment["NEWER"] == "1"


def test_a_failed_build_shows_its_output_as_text(engine, recipe):
    recipe.write_text(f"FROM {require_image()}\nRUN printf 'why\\033[2J'; false")
    heard = []
    with pytest.raises(SandboxError, match=r"cannot build .* non-zero"):
        image.build_image(engine, require_image(), heard.append)
    assert "  why\\x1b[2J" in heard


@pytest.mark.parametrize("name", ["cake-test-missing", "Not An Image", "", "../info?", "a" * 9999])
async def test_a_named_image_is_never_built_or_pulled(box, name):
    with pytest.raises(SandboxError, match="image"):
        await box.open(image=name, call={"progress": pytest.fail})


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("ENV PATH=/nowhere", "no python3 on its PATH"),
        ("RUN rm /bin/bash", "no /bin/bash"),
        ("RUN rm -r /usr/lib/python3*/ctypes", "No module named 'ctypes'"),
    ],
)
async def test_an_unusable_image_fails_with_the_cause(box, derive, made_by, lines, cause):
    with pytest.raises(SandboxError, match=cause):
        await box.open(image=derive(lines))
    assert made_by(os.getpid()) == []


def test_an_old_python_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"python3 is 3\.9\.2"):
        patch.setattr(sys, "version_info", (3, 9, 2))
        patch.setattr(sys, "version", "3.9.2 (main)")
        boot.main()
