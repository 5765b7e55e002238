"""Tests what an exporter without root reports about processes that have no lease tag."""

import pytest

from promalloc_exporter.host.programs import Program, is_idle_login
from tests.support.namespaces import run_isolated


def test_the_work_age_ignores_gpu_jobs_idle_logins_and_the_exporter():
    run_isolated("tests.exporter.one_user")


def test_the_work_age_ignores_a_process_whose_environment_is_readable():
    run_isolated("tests.exporter.one_user", "readable")


@pytest.mark.parametrize(
    ("comm", "arguments", "idle"),
    [
        ("bash", ["-bash"], True),
        ("bash", ["/bin/bash", "--init-file", "/home/a/integration.sh"], True),
        ("zsh", ["zsh", "-il"], True),
        ("bash", ["bash", "-o", "vi", "--login"], True),
        ("sshd", ["sshd: ann@pts/0"], True),
        ("sshd-session", ["sshd-session: ann@pts/0"], True),
        ("tmux: server", ["tmux", "new", "-s", "work"], True),
        ("screen", ["SCREEN", "-S", "work"], True),
        ("(sd-pam)", ["(sd-pam)"], True),
        ("systemd", ["/lib/systemd/systemd", "--user"], True),
        ("dbus-broker-lau", ["/usr/bin/dbus-broker-launch", "--scope", "user"], True),
        ("bash", ["bash", "train.sh"], False),
        ("bash", ["bash", "-lic", "python train.py"], False),
        ("bash", ["bash", "-eo", "pipefail", "run.sh"], False),
        ("sh", ["sh", "-s"], False),
        ("fish", ["fish", "--command=train"], False),
        ("train.sh", ["/bin/bash", "./train.sh"], False),
        ("sleep", ["sleep", "600"], False),
        ("python3", ["python3"], False),
        ("systemd-run", ["systemd-run", "--wait", "train"], False),
    ],
)
def test_an_idle_login_is_a_waiting_shell_or_a_daemon_of_the_session(comm, arguments, idle):
    assert is_idle_login(Program.parse(comm.encode(), "\0".join([*arguments, ""]).encode())) == idle
