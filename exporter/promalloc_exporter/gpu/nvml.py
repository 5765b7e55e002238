"""Calls NVML, and tells whether an error affects one reading, one GPU or the whole driver.

Functions are looked up by name at each call, and constants are written as NVML's fixed numbers. So a version
of pynvml that lacks a name loses only the reading that needs it.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import pynvml


class NvmlReturn(IntEnum):
    """The values of nvmlReturn_t that the exporter tells apart."""

    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_POWER = 8
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    IRQ_ISSUE = 11
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    CORRUPTED_INFOROM = 14
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    OPERATING_SYSTEM = 17
    LIB_RM_VERSION_MISMATCH = 18
    NO_DATA = 21
    VGPU_ECC_NOT_SUPPORTED = 22
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    GPU_NOT_FOUND = 28
    UNKNOWN = 999


GPU_LOST = frozenset({NvmlReturn.GPU_IS_LOST, NvmlReturn.GPU_NOT_FOUND})
DRIVER_GONE = frozenset(
    {NvmlReturn.UNINITIALIZED, NvmlReturn.DRIVER_NOT_LOADED, NvmlReturn.LIB_RM_VERSION_MISMATCH}
)
# After one of these, no other reading of the GPU can be trusted.
FATAL = GPU_LOST | DRIVER_GONE | {NvmlReturn.RESET_REQUIRED}
# These mean that this GPU, driver or user never gets the reading. Any other error may be temporary.
UNSUPPORTED = frozenset(
    {
        *(NvmlReturn.NOT_SUPPORTED, NvmlReturn.FUNCTION_NOT_FOUND, NvmlReturn.DEPRECATED),
        *(NvmlReturn.NO_PERMISSION, NvmlReturn.INVALID_ARGUMENT, NvmlReturn.NOT_FOUND, NvmlReturn.NO_DATA),
        *(NvmlReturn.VGPU_ECC_NOT_SUPPORTED, NvmlReturn.CORRUPTED_INFOROM),
        NvmlReturn.ARGUMENT_VERSION_MISMATCH,
    }
)


def call(function: str | Callable[..., Any], *arguments: object) -> Any:
    """Calls the pynvml function of that name, or the given callable. Raises NVMLError for any failure."""
    try:
        return (getattr(pynvml, function) if isinstance(function, str) else function)(*arguments)
    except pynvml.NVMLError:
        raise
    except (AttributeError, NameError, TypeError) as error:  # pynvml is older or newer than this code
        raise pynvml.NVMLError(NvmlReturn.FUNCTION_NOT_FOUND.value) from error
    except Exception as error:  # such as a name that is not UTF-8
        raise pynvml.NVMLError(NvmlReturn.UNKNOWN.value) from error


def try_call(
    function: str | Callable[..., Any], *arguments: object, on_failure: Callable[[], None] | None = None
) -> Any:
    """Works like `call`, but returns None on failure. Still raises if the GPU or the driver is gone.

    `on_failure` is called if the reading is supported but failed.
    """
    try:
        return call(function, *arguments)
    except pynvml.NVMLError as error:
        if error.value in FATAL:
            raise
        if on_failure and error.value not in UNSUPPORTED:
            on_failure()
        return None


class RequiredReadings:
    """Takes the readings without which a faulty or busy GPU could look free, and notes those that fail."""

    def __init__(self) -> None:
        self.failed: set[str] = set()

    def read(self, what: str, function: str | Callable[..., Any], *arguments: object) -> Any:
        """Works like `try_call`, and adds `what` to `failed` if the reading is supported but failed."""
        return try_call(function, *arguments, on_failure=lambda: self.failed.add(what))
