"""Carries a machine's faults and withdrawal over a change of its host name.

The default state directory is named after the host, so a renamed machine would start with an empty one.
"""

import logging
import shutil
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from promalloc_exporter.gpu.store import DamagedStateError, GpuStateFile
from promalloc_exporter.options import PROGRAM
from promalloc_exporter.withdrawal import Withdrawal

log = logging.getLogger(__name__)


def inherit_state(directory: Path, uuids: Set[str]) -> None:
    """Fills a new default state directory from the one that has these GPUs under another host name."""
    store = GpuStateFile(directory)
    try:
        if directory.parent.name != PROGRAM or store.path.exists():
            return
        others = [GpuStateFile(each) for each in directory.parent.iterdir()]
        if matches := [each for each in others if _is_same_machine(each, uuids)]:
            old = max(matches, key=lambda each: each.path.stat().st_mtime)
            if (reason := Withdrawal(old.directory).reason()) is not None:
                Withdrawal(directory).withdraw(reason)
            directory.mkdir(exist_ok=True)
            shutil.copy(old.path, store.path)
            log.info("this machine was called %s before, and keeps that state", old.directory.name)
    except FileNotFoundError:  # no exporter has run under any name
        return
    except OSError as error:
        log.warning("cannot look for this machine's state under an earlier host name: %s", error)


def _is_same_machine(store: GpuStateFile, uuids: Set[str]) -> bool:
    """Tells whether most GPUs on both sides are the same. One GPU may have moved between two machines."""
    with suppress(OSError, DamagedStateError):
        recorded = store.load().keys()
        return 2 * len(recorded & uuids) > max(len(recorded), len(uuids))
    return False
