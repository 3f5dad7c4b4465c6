from tests.support.images import BLUE, RED, colours_sent, png


def test_a_mention_attaches_an_image(start, user, model, repo):
    (repo / "red.png").write_bytes(png(RED))
    (user.home / "my shot.png").write_bytes(png(BLUE))
    cake = start()
    cake.enter('compare @red.png with @"~/my shot.png" please', "Image:", "Done in")
    assert colours_sent(model.requests[-1]) == [RED, BLUE]
    cake.enter("and @absent.png too", "cannot attach an image")
    assert len(model.requests) == 1
