import os

import pytest

TOOL_VARIABLES = (
    *("ASDF_", "CARGO_", "CONDA_", "GO", "MAMBA_", "MAVEN_", "MISE_", "NPM_CONFIG_", "PIP_"),
    *("PRE_COMMIT", "UV_", "YARN_"),
)


@pytest.fixture(autouse=True)
def no_tool_settings(monkeypatch):
    """The machine's own registries and caches stay out of these tests."""
    for name in list(os.environ):
        if name.upper().startswith(TOOL_VARIABLES):
            monkeypatch.delenv(name)
