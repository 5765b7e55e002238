"""Reads the manual's pages, and the examples in them."""

import re
import textwrap

from tests.support.tools import REPOSITORY


def read_pages(*names):
    """Returns the text of these pages, each named by its path under docs/ without the extension."""
    return "\n".join((REPOSITORY / "docs" / f"{name}.md").read_text(encoding="utf-8") for name in names)


def code_blocks(text, language):
    """Returns the fenced blocks whose language matches the pattern, including those inside a list."""
    return [textwrap.dedent(each) for each in re.findall(rf"(?s)```(?:{language})\n(.*?) *```", text)]


def command_lines(text, start=""):
    """Returns the lines of the shell examples that begin with `start`. Continued lines are joined."""
    lines = "".join(code_blocks(text, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith(start)]
