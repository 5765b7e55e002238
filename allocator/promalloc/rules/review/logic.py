"""Finds the rules that can never apply, or that do nothing, whatever the cluster is like."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf

from msgspec.structs import replace

from promalloc.model.policy import Condition, Policy, Rule
from promalloc.model.selectors import Selector
from promalloc.model.units import printable, quoted
from promalloc.rules.document import RulesProblem
from promalloc.rules.promql import parser_objection
from promalloc.rules.reader import Reader

Finding = tuple[object, str]  # the part of the policy that it is about, and the warning


def logic_warnings(policy: Policy) -> Iterator[Finding]:
    for name, signal in policy.signals.items():
        if objection := parser_objection(signal.query):
            unusual = f"the query of signal {quoted(name)} is not standard PromQL ({printable(objection)})"
            yield signal, f"{unusual}. Check that your server accepts it."
    denials = [each for each in policy.rules if each.deny]
    for rule in policy.rules:
        if why := _why_never(rule, denials):
            yield rule, f"rule {rule.name} can never apply: {why}"
        elif replace(rule, name="", when=()) == Rule(""):
            yield (
                rule,
                f"rule {rule.name} does nothing: give it an effect, such as require, max_runtime or deny",
            )
        elif rule.deny and not rule.when:
            yield rule, f"rule {rule.name} has no when, so it denies every request"
    for entry in policy.nodes:
        if entry.kept_gpus and (why := _contradiction(entry.kept_gpus.tests or ())):
            yield entry, f"no request can have the GPUs that this entry keeps: {why}"


def located(findings: Iterable[Finding], reader: Reader) -> list[RulesProblem]:
    """Gives each warning the line of its part of the policy, which `reader` must have read."""
    return sorted({RulesProblem(reader.line_of(part), printable(text)) for part, text in findings})


def value_range(selector: Selector) -> tuple[float, float]:
    """Returns the lowest and the highest number that a test can pass."""
    listed = [each for each in selector.any_of if not isinstance(each, str)]
    return max(selector.least, min(listed, default=-inf)), min(selector.most, max(listed, default=inf))


def _why_never(rule: Rule, denials: Sequence[Rule]) -> str | None:
    if why := _contradiction(rule.when):
        return why
    for denial in denials[: denials.index(rule)] if rule.deny else denials:
        # Defaults can change a request so that the denial no longer matches it.
        if (
            denial.when
            and rule.defaults == Rule("").defaults
            and all(_implies(rule.when, each) for each in denial.when)
        ):
            return f"rule {denial.name} denies every request that it matches"
    return None


def _contradiction(tests: Sequence[Condition]) -> str | None:
    ranges = {each.field: value_range(each.selector) for each in tests if not each.selector.allow_missing}
    for test in (each for each in tests if each.field in ranges):
        lowest = {"workers": 1, "priority": -inf}.get(test.field, -inf if test.selector.kind.textual else 0)
        if "*" in test.selector.none_of and not test.field.startswith(("select.", "gpu_model")):
            return f"every {test.field} matches *"
        if ranges[test.field][1] < lowest:
            return f"{test.field} is never below {lowest:g}"
    gpus = ranges.get("gpus", (0, inf))[0]
    if gpus > ranges.get("total_gpus", (0, inf))[1]:
        return f"a job with {gpus:g} gpus for one worker has more total_gpus than it allows"
    return None


def _implies(tests: Sequence[Condition], other: Condition) -> bool:
    """Tells whether a request that passes all of `tests` surely passes `other`."""
    wide = other.selector
    for narrow in (each.selector for each in tests if each.field == other.field):
        if narrow.allow_missing != wide.allow_missing:
            continue
        least, most = value_range(narrow)
        is_listed = not wide.any_of or bool(narrow.any_of and set(narrow.any_of) <= set(wide.any_of))
        if (
            is_listed
            and set(wide.none_of) <= set(narrow.none_of)
            and wide.least <= least
            and most <= wide.most
        ):
            return True
    return False
