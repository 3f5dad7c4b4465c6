from collections.abc import Callable

from cake.config.options import Options as Options
from cake.config.project import Project
from cake.core.trust.config import TrustedConfig as TrustedConfig  # moved
from cake.core.trust.config import load_trusted
from cake.presentation.trust import trust_asker


def admit(
    project: Project, options: Options, confirm: Callable[[str], bool] | None
) -> TrustedConfig:
    """Goes once its callers use `load_trusted`."""
    return load_trusted(project, options, trust_asker(confirm))
