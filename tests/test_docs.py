"""The manual cannot drift from the code."""

import re

from docs.generate import pages
from tests.conftest import ROOT


def test_the_reference_pages_are_current():
    assert {path: path.read_text() for path in pages()} == pages(), "run: python -m docs.generate"


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
