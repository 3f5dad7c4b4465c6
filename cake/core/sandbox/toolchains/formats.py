"""Reads and writes the package managers' settings files, each as a nested table.

Each library is imported on use, since few users have all of these files and start-up waits.
"""

import json
import re
import tomllib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Table = dict[str, Any]


class FileFormat(NamedTuple):
    read: Callable[[str], Table]
    """Raises ValueError."""
    write: Callable[[Table], str]


def _write_toml(table: Table) -> str:
    import tomli_w

    return tomli_w.dumps(table)


def _read_ini(text: str) -> Table:
    import configparser

    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(text)
    except configparser.Error as error:
        raise ValueError("not an INI file") from error
    return {name: dict(parser[name]) for name in parser.sections()}


def _write_ini(table: Table) -> str:
    lines = []
    for section, options in table.items():
        lines.append(f"[{section}]\n")
        lines += (f"{key} = {' '.join(value.split())}\n" for key, value in options.items())
    return "".join(lines)


def _read_assignments(text: str) -> Table:
    pairs = (line.partition("=") for line in text.splitlines())
    return {
        key.strip(): re.split(r"\s[;#]", value)[0].strip().strip("\"'")
        for key, equals, value in pairs
        if equals and not key.lstrip().startswith(("#", ";"))
    }


def _write_assignments(table: Table) -> str:
    return "".join(f"{key}={value}\n" for key, value in table.items())


def _read_yarnrc(text: str) -> Table:
    found = (
        re.fullmatch(r'"?([^\s"#]+)"?\s+"?(.*?)"?', line.strip()) for line in text.splitlines()
    )
    return {each[1]: each[2] for each in found if each}


def _write_yarnrc(table: Table) -> str:
    def spelled(text: str) -> str:
        return text if re.fullmatch("true|false|[0-9]+", text) else json.dumps(text)

    return "".join(f"{spelled(key)} {spelled(value)}\n" for key, value in table.items())


def _read_yaml(text: str) -> Table:
    if not text:
        return {}
    import yaml

    try:
        table = yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        raise ValueError("not YAML") from error
    if not isinstance(table, dict):
        raise ValueError("not a table")
    return table


def _write_yaml(table: Table) -> str:
    return json.dumps(table, indent=2, default=str) + "\n"  # JSON is YAML.


def _read_xml(text: str) -> Table:
    from xml.etree import ElementTree

    def content(element: "Element") -> Table:
        table: Table = {}
        for child in element:
            value = content(child) if len(child) else (child.text or "").strip()
            table.setdefault(child.tag.rpartition("}")[2], []).append(value)
        return {tag: values if values[1:] else values[0] for tag, values in table.items()}

    try:
        return content(ElementTree.fromstring(text.lstrip()))
    except ElementTree.ParseError as error:
        raise ValueError("not XML") from error


def _write_xml(table: Table) -> str:
    from xml.etree import ElementTree

    def fill(element: "Element", value: Table | str) -> "Element":
        if isinstance(value, str):
            element.text = value
            return element
        for tag, values in value.items():
            for each in values if isinstance(values, list) else [values]:
                fill(ElementTree.SubElement(element, tag), each)
        return element

    return ElementTree.tostring(fill(ElementTree.Element("settings"), table), "unicode") + "\n"


TOML = FileFormat(tomllib.loads, _write_toml)
INI = FileFormat(_read_ini, _write_ini)
ASSIGNMENTS = FileFormat(_read_assignments, _write_assignments)
YARNRC = FileFormat(_read_yarnrc, _write_yarnrc)
YAML = FileFormat(_read_yaml, _write_yaml)
MAVEN_XML = FileFormat(_read_xml, _write_xml)
