"""Standard input on its way to the job, and unfinished lines on their way back."""

import hashlib
import os
import pty
import random
import re
import shlex
import signal
import subprocess
import sys

import pytest

from promalloc.launch.run.streams import ReportFilter
from tests.support.allocator import COMMAND
from tests.support.running import processes_of, served
from tests.support.waiting import wait_until

UNTIL_TOLD = "until [ -e go ]; do sleep 0.05; done"


def make_local(cluster):
    for each in cluster.nodes.values():
        each.address = "127.0.0.1"
    cluster.scrape()


def test_a_piped_script_runs(run, cluster):
    make_local(cluster)
    job = run("--cpus 1", sys.executable, "-", stdin=subprocess.PIPE)
    job.process.communicate(b"print(6 * 7); raise SystemExit(3)")
    assert job.ends_with(3).out == "42\n"


def test_large_binary_input_reaches_rank_0_alone_and_is_never_taken_for_a_command(run):
    data = b"stop\nkill\ninput end\n" + random.Random(1).randbytes(5_000_000) + b"\nkill\n\0"
    job = run("--workers 2 --cpus 1", "sha256sum", stdin=subprocess.PIPE)
    job.process.communicate(data)
    assert sorted(job.ends_with(0).out.splitlines()) == [
        f"[{rank}] {hashlib.sha256(given).hexdigest()}  -" for rank, given in enumerate([data, b""])
    ]


def test_input_that_the_job_never_reads_holds_up_no_signal(run):
    with open("/dev/zero", "rb") as endless:  # noqa: PTH123
        job = run(
            "--cpus 1", "sh", "-c", f"trap 'exit 3' TERM; head -c 1 && echo up; {UNTIL_TOLD}", stdin=endless
        )
    job.wait_for("up")
    job.process.terminate()
    job.ends_with(3)
    assert processes_of(job.lease) == []


def test_input_that_is_cut_off_does_not_look_complete(run, tmp_path):
    script = "trap '' TERM; cat && touch complete"
    job = run("--cpus 1 --grace 1s", "sh", "-c", script, stdin=subprocess.PIPE)
    with job.process.stdin as pipe:
        os.write(pipe.fileno(), b"half")
        job.wait_for("half")
        job.process.kill()
        wait_until(lambda: not processes_of(job.lease))
    assert not (tmp_path / "complete").exists()


def test_a_terminal_is_left_to_the_shell_in_the_background_and_read_in_the_foreground(cluster, tmp_path):
    make_local(cluster)
    job = f"touch up; {UNTIL_TOLD}; read -r word; echo $word >heard"
    script = f"""
        stty tostop
        {shlex.join([*COMMAND, "run", "--cpus", "1", "--", "sh", "-c", "echo hello; " + job])} &
        until [ -e up ]; do sleep 0.05; done
        sleep 0.5; jobs >jobs; read -r word; echo $word >>jobs; touch go; fg
    """
    ours, terminal = pty.openpty()
    os.write(ours, b"first\nsecond\n")
    with served(cluster) as url:
        command = ["setsid", "--ctty", "bash", "-m", "-c", script]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        shell = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PROMALLOC_URL": url}, **streams)
        try:
            assert shell.wait(60) == 0
        finally:
            shell.send_signal(signal.SIGHUP)
            os.close(ours)
            os.close(terminal)
    assert re.fullmatch(r"(?s)\[1\]\+ +Running.*\nfirst\n", (tmp_path / "jobs").read_text())
    assert (tmp_path / "heard").read_text() == "second\n"


def test_a_progress_bar_is_shown_at_once_and_unchanged(run, tmp_path):
    job = run("--cpus 1", "sh", "-c", f"printf '\\repoch 2/3'; printf 'Go on? ' >&2; {UNTIL_TOLD}")
    job.wait_for("epoch 2/3")
    wait_until(lambda: job.err.endswith("\nGo on? "))
    job.process.terminate()
    assert "\nGo on? \npromalloc: " in job.ends_with(128 + signal.SIGTERM).err


def test_unfinished_lines_of_several_members_are_shown_under_their_labels(run, tmp_path):
    script = f"printf '\\repoch 2/3'; {UNTIL_TOLD}; [ $RANK = 0 ] || printf ' done'"
    job = run("--workers 2 --cpus 1", "sh", "-c", script)
    assert sorted(job.wait_for(r"(?m)^\[(\d)\] epoch 2/3$", 2)) == ["0", "1"]
    (tmp_path / "go").touch()
    assert re.search(r"(?m)^\[1\] (epoch 2/3)? done$", job.ends_with(0).out)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_report_is_found_however_the_reads_cut_it(size):
    data, found = b"a\x01b\x01mark exited 7\nc\x01ma\x01mark alive\n.", []
    reports = ReportFilter("mark", found.append)
    rest = b"".join(reports.remove_from(data[at : at + size]) for at in range(0, len(data), size))
    assert (rest, found) == (b"a\x01bc\x01ma.", ["exited 7", "alive"])
