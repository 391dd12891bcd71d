"""The commands of the docs, so that the tests run what users are told to."""

import re

from tests.released.versions import ROOT


def block(page, words):
    """The one code block of a page that holds these words."""
    text = (ROOT / "docs" / page).read_text()
    (found,) = [
        code for code in re.findall(r"^```\w+\n(.*?)^```", text, re.MULTILINE | re.DOTALL) if words in code
    ]
    return found
