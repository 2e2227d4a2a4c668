"""Check that the links and repository paths in the documentation exist."""

import re

import pytest
from environment import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
REPOSITORY_PATH_PATTERN = re.compile(
    r"(?<![\w/.])(?:detinfuse|speed|tests|configs|docs|callbacks|datamodules|lightning_modules)/[\w/-]+(?:\.[a-z]+)?"
)


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_mentioned_repository_paths_exist(page):
    paths = REPOSITORY_PATH_PATTERN.findall(page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
