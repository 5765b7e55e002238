"""Finds the mistakes in a query that no server would accept.

The parser knows the PromQL of one version of Prometheus. VictoriaMetrics' MetricsQL and later versions of
Prometheus have more, so a query that the parser rejects is an error only if it also shows a known mistake.
"""

import json
import re
import warnings

import promql_parser

from promalloc.model.units import quoted

_MAX_PARSED = 4000  # characters; the parser is recursive, and deeper nesting could overflow its stack
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`"""
_STRING_COMMENT_OR_ESCAPE = re.compile(rf"({_STRING})|(#[^\n]*)|\\.", re.DOTALL)
_KEYWORD = (
    r"(?:and|or|unless|atan2|by|without|on|ignoring|group_left|group_right|bool|offset|anchored|smoothed"
    r"|fill\w*|default|if|ifnot|limit|prefix|keep_metric_names|with)\b"
)
_NO_TEMPLATE = r"\A(?!.*\bwith\s*\()"  # MetricsQL's WITH gives names to strings and lists of matchers
# These are searched for in the query without its comments, and with § in the place of each string.
_MISTAKES = {
    r"\A\s*\Z": "it holds only a comment",
    r"[\"'`]": "a quotation mark is never closed",
    r"[\u2018\u2019\u201c\u201d]": "it has curly quotation marks: type straight ones",
    r"[&|;]": "&, | and ; are not operators: write `and` or `or`",
    r"[-+/%^<>=~]\s*(?:[)}\],]|\Z)|[*,]\s*\Z|[\w)}\]]\s+(?:and|or|unless|by|without|offset)\s*\Z": (
        "something is missing after an operator"
    ),
    r"\A\s*[*/%^<>=!,]|[-+*/%^]\s*[*/%^]": "something is missing before an operator",
    rf"(?<![\w.:])(?!{_KEYWORD})[\w.:]+\s+(?!{_KEYWORD})\w": "two words have no operator between them",
    r"\b(?:by|without)\s+\w+\s*\(": "the labels after `by` or `without` need parentheses",
    r"=~?\s*§\s*\w+\s*[=!]": "two label matchers have no comma between them",
    r"\{[^{}]*==": "a label is matched with =, not ==",
    r"\[\s*(?:\]|\d+\s*(?:sec|min|hr|hour|day|week))": "a range needs a duration such as 30s, 5m or 2h",
    _NO_TEMPLATE + r".*\{\s*\w+\s*\}": 'a label needs a value to match, as in {job="promalloc"}',
    _NO_TEMPLATE + r".*\{[^{}]*[=~]\s*\w": "a label's value needs quotation marks",
    _NO_TEMPLATE + r"(?:[^{]|\{[^}]*\})*?(?<![=!<>])=(?!=)": "values are compared with ==, >= or <=, not =",
}
_BAD_PATTERN = "illegal regex for "
# Python's names for faults that are faults in the servers' regular expressions too.
_PATTERN_FAULTS = ("missing )", "unbalanced", "unterminated character", "nothing to", "bad escape (end")


def checked_query(query: str) -> str:
    """Returns the query. Raises ValueError, with the cause, if no server could run it."""
    objection = parser_objection(query)
    if objection and (mistake := _mistake(query, objection)):
        raise ValueError(f"it is not valid PromQL: {mistake}")
    return query


def parser_objection(query: str) -> str | None:
    """Returns why the parser rejects the query, or None if it does not."""
    if len(query) > _MAX_PARSED:
        return "it is too long to be checked in full"
    try:
        promql_parser.parse(_STRING_COMMENT_OR_ESCAPE.sub(_without_backticks, query))
    except ValueError as error:
        return str(error)
    except BaseException as error:  # a panic in the parser is no Exception, and its class cannot be imported
        if type(error).__name__ != "PanicException":
            raise
        return f"the parser failed: {error}"
    return None


def _without_backticks(found: re.Match[str]) -> str:
    """Rewrites a raw string as a quoted one, since the parser wrongly looks for escapes in it."""
    return json.dumps(found[0][1:-1], ensure_ascii=False) if found[0].startswith("`") else found[0]


def _mistake(query: str, objection: str) -> str | None:
    """Returns the known mistake that a rejected query has, or None if a server might still accept it."""
    if objection.startswith(_BAD_PATTERN):
        return _pattern_mistake(objection.removeprefix(_BAD_PATTERN))
    if objection.startswith("unknown escape sequence"):
        return f"{objection}: inside quotation marks, write each backslash twice"
    code = _STRING_COMMENT_OR_ESCAPE.sub(lambda found: "§" if found[1] else "" if found[2] else "_", query)
    for pattern, mistake in _MISTAKES.items() if len(code) <= _MAX_PARSED else ():
        if re.search(pattern, code, re.IGNORECASE | re.DOTALL):
            return mistake
    for left, right in ("{}", "[]", "()"):
        if surplus := code.count(left) - code.count(right):
            return f"a {left} is never closed" if surplus > 0 else f"a {right} was never opened"
    if re.search(r"\[[^\[\]()]*\)|\([^\[\]()]*\]|\{[^{}()]*\)", code):
        return "its brackets close in the wrong order"
    return objection if objection.startswith("unexpected right") else None


def _pattern_mistake(pattern: str) -> str | None:
    """Checks a regular expression with Python's `re`, since the parser rejects some valid ones."""
    fault = None
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except re.error as error:
        is_reversed_range = re.fullmatch(r"bad character range .-.", error.msg)
        fault = error.msg if is_reversed_range or error.msg.startswith(_PATTERN_FAULTS) else None
    except (RecursionError, OverflowError):
        return None
    else:
        if re.search(r"(?<!\\)(?:\(\?<?[=!]|\\[1-9](?![0-7]))", pattern):
            fault = "it has no look-ahead, look-behind or back-references"
    return fault and f"{quoted(pattern)} is not a regular expression that Prometheus takes ({fault})"
