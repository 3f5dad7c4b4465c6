import re

import pytest

from cake.core.sandbox.backends.landlock_only import NEVER, WEAK_WALLS
from tests.manual.pages import CHECKOUT, PAGES


def test_the_security_page_lists_exactly_the_gaps_that_the_probes_show():
    section = (CHECKOUT / "SECURITY.md").read_text().split("### Landlock alone")[1].split("###")[0]
    listed = set(re.findall(r"^\| (.+) \| (every abi|below abi \d+) \|$", section.lower(), re.M))
    assert listed == {
        (
            wall.gap.lower(),
            "every abi" if wall.since_abi == NEVER else f"below abi {wall.since_abi}",
        )
        for wall in WEAK_WALLS.values()
        if wall.gap
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_architecture_page_names_files_that_exist():
    page = (CHECKOUT / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`(\w+/[\w/.]*)`", page)) - {"cake/_data/"}
    assert len(paths) > 20
    assert [
        p for p in paths if not any((CHECKOUT / top / p).exists() for top in ("cake", ""))
    ] == []
