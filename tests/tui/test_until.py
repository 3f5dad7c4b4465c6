from tests.support.model import bash


def test_the_check_is_given_changed_and_removed(start, model, repo):
    model.script("I fixed it.", bash("touch a"), "Now.")
    cake = start("--until", "test -e a")
    cake.enter("fix it", "Files changed: a", "Check passed: test -e a (2 runs)", "Done in")
    cake.enter('/until "test -e b"', "until `test -e b` passes")
    cake.enter("more", "No files changed", "Check failed: test -e b (exit 1; 5 runs)")
    cake.enter("/until off", "have no check")
    cake.enter("talk")
    cake.see("Done in", times=2)
    assert cake.text.count("Check ") == 2
