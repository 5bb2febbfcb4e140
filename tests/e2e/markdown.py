"""Reads the manual, so that tests run what it shows."""

import re

from harness import ROOT


def code_blocks(page, language):
    """The text of each fenced block in that language. `page` is from the top of the project."""
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
