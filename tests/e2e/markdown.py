"""Reads the manual, so that tests run what it shows."""

import re

from harness import ROOT


def code_blocks(page, language, section=None):
    """The text of each fenced block in that language. `page` is from the top of the project.

    `section` is the title of a second-level heading, to take only the blocks under it.
    """
    text = (ROOT / page).read_text()
    if section:
        [text] = [part for part in text.split("\n## ") if part.startswith(f"{section}\n")]
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
