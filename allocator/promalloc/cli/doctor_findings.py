"""What `promalloc doctor` found, and how it is shown."""

from collections import defaultdict
from typing import Literal, NamedTuple

from promalloc.cli.output import say
from promalloc.model.units import counted

MAX_ALIKE = 10


class Finding(NamedTuple):
    """A note explains, but needs no repair."""

    severity: Literal["problem", "note"]
    code: str
    detail: str
    mend: str
    node: str | None = None


def show_findings(findings: list[Finding], subject: str) -> None:
    """Problems come first. A cause that many nodes share is cut short, so that it hides no other."""
    alike = defaultdict(list)
    for finding in sorted(findings, key=lambda each: each.severity != "problem"):
        alike[finding.severity, finding.code].append(finding)
    for (severity, _), group in alike.items():
        shown = group[:MAX_ALIKE]
        for finding, following in zip(shown, [*shown[1:], None], strict=True):
            say(f"{severity.capitalize()}: {finding.detail}", "red" if severity == "problem" else "")
            if following is None or following.mend != finding.mend:
                say(f"  {finding.mend}")
        if more := len(group) - len(shown):
            say(f"  And {more} more of this kind: --json lists them all.")
        say()
    problems = sum(finding.severity == "problem" for finding in findings)
    say(f"Found {counted(problems, 'problem')}." if problems else f"Nothing is wrong with {subject}.", "bold")
