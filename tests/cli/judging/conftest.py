from tests.support.judge import bodies, cake, judge, make_judge, tree, until  # noqa: F401
