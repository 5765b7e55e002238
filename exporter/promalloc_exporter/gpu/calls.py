"""Sorting NVML's errors: those of one field, of one card, and of the driver."""

from collections.abc import Callable
from typing import Any

import pynvml

UNSUPPORTED = frozenset({pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND})
CARD_GONE = frozenset({pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED})
DRIVER_GONE = frozenset(
    {
        pynvml.NVML_ERROR_UNINITIALIZED,
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    }
)
# These say that a reading exists and was missed, not that the card or this user never has it.
MISSED = frozenset(
    {
        pynvml.NVML_ERROR_UNKNOWN,
        pynvml.NVML_ERROR_TIMEOUT,
        pynvml.NVML_ERROR_MEMORY,
        pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
    }
)


class Vitals:
    """Takes the readings without which a faulty or busy card would pass for a free one."""

    def __init__(self) -> None:
        self.missed: set[str] = set()

    def read(self, what: str, call: Callable[..., Any], *arguments: object) -> Any:
        """As `optional`, and notes a miss."""
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            if error.value in CARD_GONE or error.value in DRIVER_GONE:
                raise
            if error.value in MISSED:
                self.missed.add(what)
            return None


def optional(call: Callable[..., Any], *arguments: object) -> Any:
    """None where only this reading fails. Raises where the card or the driver is gone."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in CARD_GONE or error.value in DRIVER_GONE:
            raise
        return None


def if_supported(call: Callable[..., Any], *arguments: object) -> Any:
    """None where the card lacks the feature. Raises on any other error."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in UNSUPPORTED:
            raise
        return None
