"""What a command may swap in between a look at a path and its use."""

import pytest

from cake.core.disk import Disk


@pytest.mark.parametrize(
    "use",
    [
        lambda disk, root: disk.open(f"{root}/link"),
        lambda disk, root: disk.open(f"{root}/pipe"),
        lambda disk, root: disk.open(f"{root}/folder/outside"),
        lambda disk, root: disk.create(f"{root}/link"),
        lambda disk, root: disk.create(f"{root}/dangling"),
        lambda disk, root: disk.chmod(f"{root}/link", 0o777),
    ],
)
def test_only_plain_files_are_opened_made_or_changed(plain, use):
    plain.sh("touch ../outside; ln -s ../outside link; ln -s ../new dangling; ln -s .. folder")
    plain.sh("mkfifo pipe")
    with Disk() as disk, pytest.raises(OSError):
        use(disk, plain.root)
