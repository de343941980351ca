"""The code blocks of the project's Markdown pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_blocks(page, heading=None):
    """`(language, code)` for each block of a page, or of its section under `## heading`."""
    text = (ROOT / page).read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
