import json

import pytest

from cake.agent.ranking import measure
from cake.config.project import find_project
from tests.support.agent import session_with
from tests.support.model import bash

FILES = {
    "Makefile": (
        ".PHONY: run test\nrun:\n\tpython3 app.py\n\ntest: calc.o \\\n lint\n\t$(MAKE) inner\n"
        "calc.o: calc.c\n\tcc -c calc.c\n"
        "LINT := python3 lint.py\nlint: ; $(LINT)\ninner:\n\n\tsh ci.sh\n"
    ),
    "ci.sh": 'test "$(python3 cli.py 1)" = 1\npython3 tool.py | grep -q x\npytest\n',
    "package.json": json.dumps(
        {
            "main": "index.js",
            "scripts": {
                "start": "node index.js",
                "pretest": "node prepare.js",
                "test": "node run.js",
            },
        }
    ),
    "lib.rs": "fn a() {}\n#[cfg(test)]\nmod tests {\n    #[test]\n    fn b() {}\n}\n",
    "tests/test_a.py": "def test_a(): assert 0\n",
    "tests/test_b.py": "",
    "tests/test_c.py": "",
}
SCRIPTS = "app.py calc.c cli.py tool.py lint.py ci.sh pytest.ini index.js prepare.js run.js"


@pytest.fixture
def work_of(repo, model):
    (repo / "tests").mkdir()
    for name, text in FILES.items():
        (repo / name).write_text(text)

    async def work_of(command, *checks):
        model.script(bash(command))
        async with session_with(sandbox_mode="overlay") as session:
            await session.prompt("Go.")
        return [measure(find_project(), session.id, check) for check in checks]

    return work_of


async def test_the_check_is_what_it_runs_and_not_what_it_examines(work_of):
    checks = "make test", "npm test", "test -f app.py"
    make, npm, exists = await work_of(f"for f in {SCRIPTS}; do echo >> $f; done", *checks)
    assert make.changed_check == ("ci.sh", "lint.py", "pytest.ini")
    assert npm.changed_check == ("prepare.js", "run.js")
    assert exists.changed_check == ()


async def test_new_tests_are_allowed_and_nothing_that_bears_on_old_ones(work_of):
    (work,) = await work_of(
        r"sed -i 's/^}/    #[test] fn c() {}\n}/; s/fn a/pub &/' lib.rs; cd tests;"
        " touch __init__.py; echo 1 | tee test_new.py data.json",
        "true",
    )
    assert work.changed_tests == () and work.files == 4
    (work,) = await work_of(
        r"sed -i 's/#\[test/#[ignore] &/' lib.rs; echo tests/ > .gitignore; cd tests;"
        " sed -i '1i @skip' test_a.py; rm test_b.py; mv test_c.py test_d.py;"
        " echo 1 | tee conftest.py calc.py ../pytest.ini",
        "true",
    )
    names = [path.removeprefix("tests/") for path in work.changed_tests]
    assert " ".join(names) == "lib.rs pytest.ini calc.py conftest.py test_a.py test_b.py test_c.py"


async def test_an_ignored_script_is_the_check_and_a_built_program_is_not(repo, work_of):
    (repo / ".gitignore").write_text("out/\n")
    (repo / "out").mkdir()
    (repo / "out/check.sh").write_text("out/program\n")
    (repo / "out/program").write_bytes(b"\0")
    (work,) = await work_of("echo | tee -a out/*", "sh out/check.sh")
    assert work.changed_check == ("out/check.sh",)


async def test_a_binary_file_weighs_by_its_size(work_of):
    (work,) = await work_of("head -c 8000 /dev/zero | tee blob a.pyc > .coverage", "true")
    assert work.size == (101, 1)
