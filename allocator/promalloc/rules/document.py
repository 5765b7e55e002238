"""Parses YAML into nodes with line numbers. Scalars such as `no`, `1.10` and `010` stay text."""

from typing import Any, NamedTuple

import yaml

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 20
MAX_VALUES = 100_000  # with aliases written out


class RulesProblem(NamedTuple):
    line: int
    message: str


class RulesError(Exception):
    def __init__(self, problems: list[RulesProblem]) -> None:
        super().__init__(problems)
        self.problems = problems


def compose(content: bytes, example: str) -> yaml.Node:
    """Parses a file, or raises RulesError. `example` is the minimal content to suggest for an empty file."""
    if len(content) > MAX_BYTES:
        raise RulesError([RulesProblem(1, "the file is larger than 1MiB: use globs in place of long lists")])
    try:
        root = yaml.compose(content, Loader=_BoundedLoader)
    except yaml.MarkedYAMLError as error:
        raise RulesError([_syntax_problem(error)]) from None
    except yaml.reader.ReaderError as error:
        # The position counts characters if the file could be decoded, and bytes if not.
        text = content.decode("utf-8" if error.encoding == "unicode" else "latin-1", errors="replace")
        line = text.count("\n", 0, error.position) + 1
        raise RulesError([RulesProblem(line, f"{error.reason}: save the file as plain UTF-8 text")]) from None
    if not isinstance(root, yaml.Node) or root.value == "":
        raise RulesError([RulesProblem(1, f"the file is empty: write at least `{example}`")])
    return root


def as_text(content: bytes) -> str:
    """Decodes a file that `compose` accepts, in the way that YAML does."""
    return content.decode(yaml.reader.Reader(content).encoding or "utf-8")


def _syntax_problem(error: yaml.MarkedYAMLError) -> RulesProblem:
    """Turns a YAML error into a problem, with advice for the common mistakes."""
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    message = ", ".join(filter(None, (error.context, error.problem)))[:300]
    # YAML often notices a mistake only on the line after it.
    nearby = (mark.buffer or "").splitlines()[max(line - 2, 0) : line] if mark else []
    if "'\\t'" in message:
        message += ": use spaces, not tabs"
    elif "alias" in message:
        message += ": put a glob that starts with * in quotes"
    elif any("\N{NO-BREAK SPACE}" in each for each in nearby):
        message += ": replace the no-break space on this line or the one before with a plain space"
    elif any(each.lstrip().startswith("```") for each in nearby):
        message += ": remove the ``` lines"
    elif any(each.lstrip().startswith("//") for each in nearby):
        message += ": start a comment with #, not //"
    elif error.context_mark and error.context_mark.line + 1 != line:
        message += f": check the indentation, brackets and quotes from line {error.context_mark.line + 1} on"
    return RulesProblem(line, f"not valid YAML: {message}")


class _BoundedLoader(yaml.BaseLoader):
    """Limits a document's size and depth as if its aliases were expanded, without expanding them."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._values = 0
        self._depth = 0
        self._deepest = 0
        self._extent: dict[int, tuple[int, int]] = {}

    def scan_to_next_token(self) -> None:
        """Skips white space, including the tabs that YAML allows but PyYAML rejects."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            ahead = 1
            while self.peek(ahead) in " \t":
                ahead += 1
            indents = self.allow_simple_key and not self.flow_level
            if indents and self.peek(ahead) not in "#\r\n\0":
                return
            self.forward(ahead)
            super().scan_to_next_token()

    def fetch_flow_scalar(self, style: str) -> None:
        try:
            super().fetch_flow_scalar(style)
        except (ValueError, OverflowError):
            message = "a backslash escape is no character: use single quotes"
            raise RulesError([RulesProblem(self.line + 1, message)]) from None

    def fetch_directive(self) -> None:
        try:
            super().fetch_directive()
        except ValueError:  # a version of thousands of digits
            raise RulesError([RulesProblem(self.line + 1, "this % line is not valid: remove it")]) from None

    def fetch_tag(self) -> None:
        """Rejects tags, which YAML would drop silently, so that `! H100` meant H100."""
        message = "! starts a YAML tag: to negate a test write {not: VALUE}; if it is text, quote it"
        raise RulesError([RulesProblem(self.line + 1, message)])

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        values_before, deepest_before = self._values, self._deepest
        self._depth += 1
        self._deepest = self._depth
        self._check(event)
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1
            self._extent[id(node)] = self._values - values_before, self._deepest - self._depth
        else:
            # An alias inside its own anchor has no extent yet, and no end.
            values, height = self._extent.get(id(node), (MAX_VALUES + 1, 0))
            self._values += values
            self._deepest += height
        self._check(event)
        self._depth -= 1
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _check(self, event: yaml.Event) -> None:
        line = event.start_mark.line + 1 if event.start_mark else 1
        if self._deepest > MAX_DEPTH:
            raise RulesError([RulesProblem(line, f"nested more than {MAX_DEPTH} levels deep: flatten it")])
        if self._values > MAX_VALUES:
            message = f"more than {MAX_VALUES:,} values once aliases are written out: use fewer"
            raise RulesError([RulesProblem(line, message)])
