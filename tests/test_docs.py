"""Every relative link in the README, the changelog and docs/ leads to a file and a heading."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    seen, blocks = Counter(), tokens(page)
    for index, block in enumerate(blocks):
        if block.type == "heading_open":
            title = "".join(part.content for part in blocks[index + 1].children)
            anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    for part in (part for block in tokens(page) for part in block.children or []):
        link = part.attrs.get("href") or part.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            target = page.parent / unquote(url.path) if url.path else page
            if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# What `x` is, in short\n\n```sh\n# comment [no link](code.md)\n```\n\n"
        "[good](page.md#what-x-is-in-short) [outside](https://example.org/page.md)\n"
        "[no\nfile](gone.md) ![no picture](gone.png)\n\n| a |\n|---|\n| [no heading](#comment) |\n"
    )
    assert list(broken_links(page)) == ["gone.md", "gone.png", "#comment"]
