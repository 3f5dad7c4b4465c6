import pytest

from cake.config.project import find_project
from cake.errors import ToolError
from cake.tools.memory import Remember, read_notes, write_notes


async def test_one_note_is_rewritten_or_dropped_and_the_rest_stay(repo):
    project = find_project()
    tool = Remember(project)

    async def replace(replaces, text=""):
        return (await tool.run(tool.parse({"text": text, "replaces": replaces}), None)).text

    before = "# Mine\n\n- Use make.\n- Use make. Not ninja.\n  * Tabs,  always."
    write_notes(project, before)
    for words, problem in (("make", "2 notes"), ("cargo", "no note"), (" ", "empty")):
        with pytest.raises(ToolError, match=problem):
            await replace(words)
    assert read_notes(project) == before
    assert "- Use make." in await replace("Use make.", "Use\njust.")
    assert "Not ninja" in await replace("ninja")
    assert read_notes(project) == "# Mine\n\n- Use just.\n  * Tabs,  always."
    await replace("Tabs, always", "Use just.")
    assert read_notes(project) == "# Mine\n\n- Use just."
