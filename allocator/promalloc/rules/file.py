"""Reloads the rules file when it is edited. After a bad edit, the last good rules stay in force."""

import logging
from pathlib import Path

from promalloc.model.policy import Policy
from promalloc.rules.document import MAX_BYTES, RulesError, RulesProblem
from promalloc.rules.loader import load_policy

log = logging.getLogger(__name__)


class RulesFile:
    """Holds the policy that is in force. With no path, there are no rules.

    Raises RulesError if the file is invalid from the start.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.problems: list[RulesProblem] = []
        self.failures = 0
        self._loaded = self._last_seen = self._read()
        self.policy = _load(self._loaded)

    @property
    def content(self) -> bytes | None:
        """The text that was last loaded or rejected, or None if the file could not be read."""
        return self._loaded if isinstance(self._loaded, bytes) else None

    def poll(self) -> bool:
        """Reloads the file if it was edited, and tells whether the policy changed.

        A half-written file can be valid, so new content is loaded only once two polls in a row have seen it.
        """
        previous, content = self._last_seen, self._read()
        self._last_seen = content
        if content != previous or content == self._loaded:
            return False
        self._loaded = content
        try:
            self.policy = _load(content)
        except RulesError as error:
            self.problems = error.problems
            self.failures += 1
            for line in problem_lines(self.path, error.problems):
                log.error("Rules rejected, the last good ones still serve: %s", line)
            return False
        self.problems = []
        log.info("Rules reloaded from %s", self.path)
        return True

    def _read(self) -> bytes | RulesProblem:
        return read_content(self.path) if self.path else b"version: 1"


def read_content(path: Path) -> bytes | RulesProblem:
    """Reads a YAML file, but no more of it than shows that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        return RulesProblem(1, f"cannot read the file: {error.strerror}")


def problem_lines(path: Path | None, problems: list[RulesProblem]) -> list[str]:
    """Formats each problem as PATH:LINE: MESSAGE."""
    return [f"{path}:{line}: {message}" for line, message in problems]


def _load(content: bytes | RulesProblem) -> Policy:
    if isinstance(content, RulesProblem):
        raise RulesError([content])
    return load_policy(content)
