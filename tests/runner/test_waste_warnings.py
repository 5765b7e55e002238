"""`run` and the runner pass on the warning of `reclaim_unused`, and then end the job."""

import subprocess
import sys

from tests.support.allocator import QUICK_RULES
from tests.support.waiting import wait_until

RUN = "run --gpus 1 --ttl 3s -- sleep 600"
RULE = "rules: [{name: no-parking, reclaim_unused: {warn_after: 1s, after: 6s}}]"


def test_the_holder_is_warned_and_the_job_ends(user, allocator):
    allocator.rules_file.write_text(QUICK_RULES + RULE)
    try:
        job = int(user("submit --gpus 1 --ttl 3s -- sleep 600").stdout)
        with_run = subprocess.Popen(
            [sys.executable, "-m", "promalloc", *RUN.split()], stderr=subprocess.PIPE, text=True
        )
        wait_until(lambda: "no-parking takes this lease back" in (user.task(job)["reason"] or ""))
        stderr = with_run.communicate(timeout=60)[1]
        assert stderr.index("no-parking takes this lease back") < stderr.index("no-parking took it back")
        user.wait_for_state(job, "failed")
        assert "no-parking took it back" in user.task(job)["reason"]
    finally:
        allocator.rules_file.write_text(QUICK_RULES)
