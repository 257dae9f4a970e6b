"""The manual against the code. Its Python examples need real models, and run in real/test_docs.py."""

import re
import shlex
from pathlib import Path

import pytest

from samesay.cli.main import make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@each_page
def test_the_commands_that_are_shown_parse(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL):
        for arguments in re.findall(r"^(?:samesay|scripts/run) (.*?)(?: > .*)?$", block, re.MULTILINE):
            make_parser().parse_args(shlex.split(arguments, comments=True))


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_the_map_has_every_package_and_its_files_exist():
    package, table = ROOT / "samesay", (ROOT / "docs" / "architecture.md").read_text().partition("\n## ")[0]
    parts = {path.parent.name for path in package.glob("*/**/__init__.py")} | {x.stem for x in package.glob("[!_]*.py")}
    named = set(re.findall(r"`([\w.]+)`", table))
    assert parts - named == set()
    assert {name for name in named if "." in name and not any(package.rglob(name))} == set()
