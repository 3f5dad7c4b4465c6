import json

import pytest

from cake.config.project import find_project
from cake.errors import SetupError
from cake.store.rules import RememberedApproval, load_rules, save_rules
from cake.store.sessions import record_line


def test_remembered_approvals_keep_their_stored_shape(repo, user):
    project = find_project()
    rules = [RememberedApproval("cat caf\udce9", ()), RememberedApproval(None, ("a.test",))]
    save_rules(project, rules)
    (path,) = (user.data / "rules").iterdir()
    assert json.loads(path.read_bytes()) == {
        "version": 1,
        "rules": [
            {"command": "cat caf\udce9", "hosts": []},
            {"command": None, "hosts": ["a.test"]},
        ],
    }
    assert load_rules(project) == rules
    path.write_text('{"version": 1, "rules": [{"command": "ls"}]}')
    with pytest.raises(SetupError, match="damaged; delete it"):
        load_rules(project)


@pytest.mark.parametrize("key", ["sk-0123456789", 'sk-01234"56789', "sk-0123\\456789é"])
def test_a_record_holds_no_key_however_json_spells_it(key):
    line = record_line({"output": f"{key} and {key}-longer"}, [key, f"{key}-longer"])
    assert json.loads(line) == {"output": "[key] and [key]"}
