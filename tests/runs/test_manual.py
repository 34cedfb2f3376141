"""The pages that describe the daemon keep up with it."""

import re
from pathlib import Path

from ngnd.cli.service import make_parser

TOP = Path(__file__).parents[2]
PAGES = sorted((TOP / "man").glob("*.md"))


def test_every_option_of_the_daemon_is_in_its_page():
    page = (TOP / "man/ngnd.8.md").read_text()
    options = set(re.findall(r"--[a-z-]+", make_parser().format_help())) - {"--help"}
    assert options and all(f"| `{option}" in page for option in options)


def test_the_readme_links_to_every_page_and_to_no_other():
    linked = set(re.findall(r"\]\((man/[^)]+)\)", (TOP / "README.md").read_text()))
    assert linked >= {f"man/{page.name}" for page in PAGES}
    assert all((TOP / path).exists() for path in linked)


def test_pages_refer_only_to_pages_that_exist():
    for page in PAGES:
        for name, section in re.findall(r"\b(ngn[\w.-]*)\((\d)\)", page.read_text()):
            assert TOP / f"man/{name}.{section}.md" in PAGES, f"{page.name}: {name}({section})"
