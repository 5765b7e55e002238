"""The client's exceptions."""

from typing import Any

Json = dict[str, Any]
TOKEN_HINT = "Set PROMALLOC_TOKEN to a valid token: an admin makes one with `promalloc tokens create`."


class PromallocError(Exception):
    """The base class of every error that the client raises."""


class Unreachable(PromallocError):
    """No allocator answered."""


class Refused(PromallocError):
    """The allocator refused the request. `code` is a stable error code, and `problem` is the whole reply."""

    def __init__(self, problem: Json, retry_after: float | None = None) -> None:
        super().__init__(problem, retry_after)
        self.problem = problem
        self.code: str = problem["code"]
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code}: {describe_problem(self.problem)}"


def describe_problem(problem: Json) -> str:
    """Returns a refusal's message, with a hint about tokens if authentication failed."""
    detail = str(problem.get("detail"))
    needs_hint = problem["code"] == "unauthenticated" and "PROMALLOC_TOKEN" not in detail
    return f"{detail} {TOKEN_HINT}" if needs_hint else detail
