import pytest

from cake.core.changes.results import Summary
from cake.presentation.changes import summary_lines


@pytest.mark.parametrize(
    ("advice", "shown"),
    [
        ("`cake discard 3f2a9c1e -- PATH`", "`/discard PATH`"),
        ("`cake undo --redo`", "`/redo`"),
        ("`cake apply 3f2a9c1e-9eea-450d`", "`cake apply 3f2a9c1e-9eea-450d`"),
        ("`cake undo --any-author`", "`cake undo --any-author`"),
    ],
)
def test_only_advice_that_has_a_slash_command_is_reworded(advice, shown):
    assert summary_lines(Summary(1, [advice]), slash=True) == [shown]
