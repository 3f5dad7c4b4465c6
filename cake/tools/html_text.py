"""Turns a web page into text that keeps headings, lists, tables, code and links."""

import re
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import urljoin

_UNSEEN = {"script", "style", "template", "svg", "noscript", "iframe"}
_PARAGRAPHS = {"p", "title", "table", "ul", "ol", "dl", "blockquote", "section", "article", "hr"}
_LINES = {"div", "br", "tr", "dt", "dd", "header", "footer", "nav", "main", "summary", "option"}
_MARKS = {"li": "- "} | {f"h{level}": "#" * level + " " for level in range(1, 7)}


def html_to_text(html: str, url: str) -> str:
    page = _Page(url)
    # Older parsers raise on an unknown `<![`, and `close` takes quadratic time on unfinished tags.
    page.feed(html.replace("<![", "<! [") + "\n")
    return "".join(page.pieces).strip()


class _Page(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._url = url
        self._unseen: list[str] = []
        self._in_code = False
        self._link: tuple[str, int] | None = None
        # White space is held back until text follows, so that empty elements leave no gaps.
        self._gap = ""
        self._mark = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _UNSEEN:
            self._unseen.append(tag)
        if self._unseen:
            return
        self._separate(tag)
        if tag in _MARKS:
            self._mark = _MARKS[tag]
        elif tag == "pre":
            self._add("```\n")
            self._in_code = True
        elif tag in ("td", "th") and "\n" not in self._gap:
            self._gap = " | "
        elif tag == "a" and not self._in_code:
            self._link = (dict(attrs).get("href") or "#", len(self.pieces))

    def handle_endtag(self, tag: str) -> None:
        if self._unseen:
            if tag == self._unseen[-1]:
                self._unseen.pop()
            return
        if tag == "pre" and self._in_code:
            self._in_code = False
            self._add("```" if self.pieces[-1].endswith("\n") else "\n```")
        elif tag == "a" and self._link:
            (target, start), self._link = self._link, None
            with suppress(ValueError):
                address = urljoin(self._url, target.strip())
                if len(self.pieces) > start and target[0] != "#" and address.startswith("http"):
                    self.pieces.append(f" <{address[:500]}>")
        self._separate(tag)

    def handle_data(self, data: str) -> None:
        if self._unseen:
            return
        if self._in_code:
            self._add(data)
            return
        text = re.sub(r"\s+", " ", data)
        if text.startswith(" "):
            self._gap = self._gap or " "
        if text.strip():
            self._add(text.strip())
            self._gap = " " if text.endswith(" ") else ""

    def _separate(self, tag: str) -> None:
        if tag in _PARAGRAPHS or tag == "pre" or (tag in _MARKS and tag != "li"):
            self._gap = "\n\n"
        elif (tag in _LINES or tag == "li") and self._gap != "\n\n":
            self._gap = "\n"

    def _add(self, text: str) -> None:
        self.pieces.append(self._gap + self._mark + text)
        self._gap = self._mark = ""
