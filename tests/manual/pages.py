"""The manual's pages, and the examples in them."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("hooks/*.md")])


class Example(NamedTuple):
    language: str
    """That of a fenced block, or `inline` for a code span."""
    text: str
    section: str
    file: str | None
    """The last file that the text before it names."""


def examples(page):
    section, file = "", None
    tokens = MarkdownIt().enable("table").parse(page.read_text())
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            section, file = tokens[index + 1].content, None
        elif token.type == "fence":
            yield Example(token.info, token.content, section, file)
        for span in token.children or ():
            if span.type == "code_inline":
                yield Example("inline", span.content, section, file)
                if re.fullmatch(r"\S+\.(toml|jsonl?|npmrc)", span.content):
                    file = span.content


def exchanges(console):
    """Each typed command with the output below it. cake's own lines with a verdict are output."""
    parts = re.split(r"^\$ (?!.*  \[.*\]$)((?:.*\\\n)*.*)\n", console, flags=re.M)
    return list(zip(parts[1::2], parts[2::2], strict=True))
