"""Set-user-id and set-group-id bits that a command put on a file."""

from cake.core.changes.results import note


def test_apply_leaves_out_the_bits_that_a_command_set(plain):
    plain.sh("touch old mine rewritten; chmod 755 old; chmod 4755 mine rewritten")
    plain.staged(
        "echo 1 > new; echo 1 > rewritten; chmod 6755 new old; chmod 4755 rewritten;"
        "chmod 4750 mine; mkdir -m 2775 shared"
    )
    assert note("without_set_id", "new", "old", "rewritten") in plain.review.apply().notes
    modes = plain.sh("stat -c %a new old rewritten mine shared").split()
    assert modes == ["755", "755", "755", "4750", "2775"]
    assert plain.read("rewritten") == "1\n"
    plain.review.undo()
    assert plain.sh("stat -c '%a %s' rewritten") == "4755 0\n"


def test_apply_leaves_them_out_of_a_new_dependency_folder(plain):
    plain.staged("mkdir node_modules; touch package.json node_modules/a; chmod 4755 node_modules/a")
    plain.review.apply()
    assert plain.sh("stat -c %a node_modules/a") == "755\n"


def test_without_an_overlay_they_are_named_even_among_dependencies(rig):
    rig.sh("echo node_modules > .gitignore; touch package.json mine; chmod 4644 mine")
    rig.sh("mkdir -p node_modules/a")
    summary = rig.direct(
        "touch node_modules/a/{plain,tool}; chmod 4640 mine;"
        "chmod 755 node_modules/a/plain; chmod 4755 node_modules/a/tool"
    )
    assert note("runs_code", "node_modules/a/tool") in summary.notes
