"""Sends the notices of --notify, through Apprise. A notice never has the job's command or variables."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from promalloc.client.errors import PromallocError
from promalloc.runner.store.database import JobDatabase
from promalloc.runner.store.jobs import JobStore

log = logging.getLogger(__name__)
_RETRY_DELAYS = (2, 10, 0)


def services(urls: Sequence[str]) -> Any:
    """Returns Apprise set up for these URLs, or raises PromallocError. No message repeats a URL."""
    try:
        from apprise import Apprise  # an optional extra, and slow to import
    except ImportError:
        raise PromallocError(
            "--notify needs Apprise: install promalloc with its extra, as '.[notify]'."
        ) from None
    logging.getLogger("apprise").disabled = True  # its messages can have a URL's secret in them
    found = Apprise()
    if not all(found.add(url) for url in urls):
        raise PromallocError(
            "Apprise does not know a URL of --notify. Write one such as ntfy://HOST/TOPIC or json://HOST/PATH."
        )
    return found


def send_notices(database: JobDatabase, machine: str) -> None:
    """Sends every notice that has not been tried yet, oldest first."""
    query = "SELECT job, kind, text, name FROM notices JOIN jobs ON id = job WHERE is_sent IS NULL"
    for job, kind, text, name in database.rows(f"{query} ORDER BY notices.rowid"):
        title = f"promalloc: job {job}{f' ({name})' if name else ''} on {machine}"
        is_sent = _send(JobStore(database).submission(job).notify, title, f"Job {job} {text}.")
        if not is_sent:
            log.warning("A notice about job %s could not be sent", job)
        database.rows("UPDATE notices SET is_sent = ? WHERE job = ? AND kind = ?", is_sent, job, kind)


def _send(urls: Sequence[str], title: str, body: str) -> bool:
    try:
        unsent = [services([url]) for url in urls]
    except PromallocError:
        return False
    for delay in _RETRY_DELAYS:
        unsent = [each for each in unsent if not each.notify(title=title, body=body, body_format="text")]
        time.sleep(delay if unsent else 0)
    return not unsent
