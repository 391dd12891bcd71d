"""The commands of the docs, so that the tests run what users are told to."""

import re
import textwrap

from tests.released.versions import ROOT


def block(page, words):
    """The one code block of a page that holds these words."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"^ *```\w+\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    (found,) = [code for code in map(textwrap.dedent, blocks) if words in code]
    return found


def install_bundle(host, bundle):
    """Unpack the bundle on a host that does not have it yet."""
    if host.run("command -v coordinator").returncode:
        host.copy_in(bundle, "/root/")
        host.sh(block("install.md", "tar -xzf"))
