"""Checks and cleans text before it becomes a label value or a log message."""

MAX_TEXT_LENGTH = 253


def is_plain_text(text: str) -> bool:
    """Returns whether the text is 1 to MAX_TEXT_LENGTH printable characters."""
    return 0 < len(text) <= MAX_TEXT_LENGTH and text.isprintable()


def printable(text: str) -> str:
    """Replaces line breaks and other control characters with spaces."""
    return "".join(each if each.isprintable() else " " for each in text)


def describe_error(error: Exception) -> str:
    """Returns a short, non-empty description of an error for the log."""
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
