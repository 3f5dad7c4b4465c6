"""`cake-pod`, the program that the pods of `cake batch --kubernetes` run."""

import sys

from cake.batch.kubernetes.pod import TaskPod
from cake.cli.launch import launch


def main() -> None:
    sys.exit(launch(TaskPod().run))
