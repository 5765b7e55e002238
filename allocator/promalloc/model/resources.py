"""The resources that can be counted and added up."""

from msgspec import Struct
from msgspec.structs import astuple

from promalloc.model.units import MILLI, counted, exact_size, format_size


class Resources(Struct, frozen=True, omit_defaults=True, gc=False):
    """An amount of each resource. A request's `total` is stored under these names, in this order."""

    gpus: int = 0  # thousandths
    cpus: int = 0  # thousandths
    memory: int = 0  # bytes of RAM
    vram: int = 0  # bytes on one GPU; totals and quotas count the GPU's share instead

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(*map(int.__add__, astuple(self), astuple(other)))

    def __sub__(self, other: "Resources") -> "Resources":
        return Resources(*map(int.__sub__, astuple(self), astuple(other)))

    def __mul__(self, count: int) -> "Resources":
        return Resources(*(amount * count for amount in astuple(self)))

    def covers(self, need: "Resources") -> bool:
        """Tells whether this has at least as much of every resource as `need`."""
        return all(map(int.__ge__, astuple(self), astuple(need)))

    def at_least(self, other: "Resources") -> "Resources":
        """Returns the larger amount of each resource."""
        return Resources(*map(max, astuple(self), astuple(other)))

    def amounts(self) -> dict[str, int]:
        """Returns the amounts that are not zero, by resource name."""
        return {name: amount for name, amount in zip(RESOURCE_NAMES, astuple(self), strict=True) if amount}


RESOURCE_NAMES = Resources.__struct_fields__
NO_RESOURCES = Resources()


def describe_amount(resource: str, amount: int, exact: bool = True) -> str:
    """Returns text such as "2 GPUs", "0.5 cores" or "8GiB of RAM"."""
    if resource in ("gpus", "cpus"):
        return counted(amount / MILLI, "GPU" if resource == "gpus" else "core")
    size = exact_size(amount) if exact else format_size(amount)
    return f"{size} of {'RAM' if resource == 'memory' else 'GPU memory'}"
