from tests.support.model import bash


def test_the_status_bar_and_the_command_show_the_sessions_cost(start, user, model, repo):
    user.use_model(model, price_input=0, price_output=200_000)
    model.script(bash("true"), "One.", "Two.")
    cake = start()
    cake.enter("go", "$3.00 in all")
    cake.enter("again", "Two.", "· $4.00")
    cake.enter("/cost", "This session: $4.00", "agent: $3.00", "judge: $1.00")


def test_an_unknown_cost_says_what_to_set(start, user, model, repo):
    user.use_model(model, priced=False)
    cake = start()
    cake.enter("go", "Done in", "· cost unknown")
    cake.enter("/cost", "No price is known for scripted")
