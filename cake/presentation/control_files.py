"""What cake did about changes to control files, in words."""

from cake.core.control_files.repaired import Repaired


def repair_sentence(repaired: Repaired) -> str:
    return repaired
