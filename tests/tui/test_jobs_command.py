from tests.support.model import bash
from tests.support.waiting import wait_until


def test_jobs_are_listed_shown_and_stopped(start, model, repo):
    model.script(bash("echo $((6 * 7))th; touch printed; sleep 600", background=True))
    model.script(lambda _: wait_until((repo / "printed").exists) or "Started.")
    cake = start()
    cake.enter("Build.", "goes on until the session closes", "Done in")
    cake.enter("/jobs", "1  running")
    cake.enter("/jobs 1", "[job 1: running")
    assert "\n42th" in cake.text
    cake.enter("/jobs 9", "there is no job 9")
    cake.enter("/jobs stop", "Job 1: stopped by the user")
    cake.enter("And?", "Done.")
    assert "Job 1 has ended (stopped by the user" in str(model.requests[-1])
