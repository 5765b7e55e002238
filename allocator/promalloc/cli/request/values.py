"""Parses the values of a request's flags. Each function raises ValueError with advice for the user."""

import re

from promalloc.model.units import format_duration, parse_duration, parse_number, parse_size, quoted

_MAX_NODES = 64  # the most values that a request may give for one label
_NO_LIMIT = ("0", "unlimited", "infinite")
_RANGES = re.compile(r"\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]")


def number(text: str) -> float:
    """Parses a number, and returns an int if it is whole."""
    value = parse_number(text)
    return int(value) if value.is_integer() else value


def gpus(text: str) -> float | str:
    """Checks COUNT or MODEL:COUNT. Returns COUNT as a number, and MODEL:COUNT unchanged."""
    if ":" not in text:
        try:
            return number(text)
        except ValueError:
            raise ValueError(f"{quoted(text)} is not a number: write one such as 2, 0.5 or a100:2") from None
    model_and_count(text)
    return text


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ValueError(f"{quoted(text)} is not a count: write one whole number, such as 2")
    return int(text)


def slurm_size(text: str) -> str:
    """Rewrites a size with the binary unit that Slurm means by it: 8G and 8GB both become 8GiB."""
    size = re.sub(r"(?i)(?<=[kmgtp])b$", "", text.strip())
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", size):
        if not float(size):
            raise ValueError(
                "0 could mean all of a node's memory, as in Slurm, or none: "
                "give a size such as 64G, or leave it out to reserve none"
            )
        raise ValueError(f"{quoted(size)} is not a size: it could mean {size}MiB, as in Slurm, or {size}GiB")
    if re.fullmatch(r"(?i)[0-9.]+\s*[kmgtp]", size):
        size = f"{size[:-1]}{size[-1].upper()}iB"
    parse_size(size)
    return size


def time_limit(text: str) -> str | None:
    """Parses Slurm's --time into a duration of the API, or None for no limit."""
    return None if text.strip().lower() in _NO_LIMIT else format_duration(parse_duration(text))


def model_and_count(text: str) -> tuple[str, float]:
    """Parses [MODEL:]COUNT. The model is empty if none was given."""
    model, colon, amount = text.rpartition(":")
    if ":" in model or (colon and not model.strip()) or model.strip().lower() == "gpu":
        raise ValueError(
            f"{quoted(text)} is not a count of GPUs: write one such as 2, or a100:2 for one model"
        )
    return model.strip(), number(amount)


def gres(text: str) -> tuple[str, float]:
    """Parses Slurm's gpu[:MODEL][:COUNT] into a model and a count."""
    found = re.fullmatch(
        r"(?i)(?:gres[/:])?gpu(?::([^:,]*[^:,0-9.][^:,]*|[0-9]+(?=:)))?(?::([0-9.]+))?", text.strip()
    )
    if not found:
        raise ValueError(f"{quoted(text)} is not one kind of GPU: write gpu:2, or gpu:a100:2 for one model")
    return found[1] or "", number(found[2] or "1")


def node_names(text: str) -> list[str]:
    """Expands a Slurm host list, such as gpu-[01-03,07],head."""
    names: list[str] = []
    pending = [word.strip() for word in re.split(r",(?![^\[]*\])", text) if word.strip()]
    while pending:
        word = pending.pop(0)
        if found := _RANGES.search(word):
            pending[:0] = [
                word[: found.start()] + each + word[found.end() :] for each in _expand_ranges(found[1])
            ]
        elif word not in names:
            names.append(word)
        if len(names) + len(pending) > _MAX_NODES:
            raise ValueError(f"the list names more than {_MAX_NODES} nodes: choose them by a label instead")
    if not names:
        raise ValueError("write names such as gpu-1,gpu-2 or gpu-[1-2]")
    return names


def _expand_ranges(ranges: str) -> list[str]:
    numbers = []
    for each in ranges.split(","):
        first, _, last = each.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not span:
            raise ValueError(f"the range {each} is empty: write its lower end first")
        numbers += [str(value).zfill(len(first)) for value in span[: _MAX_NODES + 1]]
    return numbers


def boolean(text: str) -> bool:
    if (word := text.casefold()) not in ("true", "yes", "false", "no"):
        raise ValueError(f"{quoted(text)} is not known: write true or false")
    return word in ("true", "yes")
