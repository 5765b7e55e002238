"""A real sshd, with keys and settings of its own. It changes nothing outside its directory."""

import getpass
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tests.support.ports import free_port
from tests.support.tools import tool
from tests.support.waiting import wait_until

_GUEST = 54321


def openssh(name: str) -> str:
    return shutil.which(name) or str(tool("sshd").resolve().with_name(name))


class Logins:
    """`client` is a program that acts as ssh. With `host`, every destination leads there."""

    def __init__(self, directory: Path, host: str | None = None):
        self.directory, self.port = directory, free_port()
        key = directory / "key"
        subprocess.run([openssh("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (directory / "known_hosts").write_text(f"node {(directory / 'key.pub').read_text()}")
        (directory / "ssh_config").write_text(
            f"HostName {host or '%h'}\nPort {self.port}\nUser {getpass.getuser()}\nIdentityFile {key}\n"
            f"IdentityAgent none\nHostKeyAlias node\nUserKnownHostsFile {directory}/known_hosts\n"
            "KexAlgorithms curve25519-sha256\nLogLevel ERROR\n"
        )
        (directory / "sshd_config").write_text(
            f"Port {self.port}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nPidFile none\nStrictModes no\n"
            f"AuthenticationMethods publickey\nPermitUserRC no\nSetEnv HOME={directory}\n"
        )
        self.client = directory / "bin/ssh"
        self.client.parent.mkdir()
        command = shlex.join([openssh("ssh"), "-F", str(directory / "ssh_config")])
        self.client.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.client.chmod(0o755)

    @contextmanager
    def serving(
        self, address: str, inside: Sequence[str] = (), as_root: bool = False
    ) -> Iterator[subprocess.Popen[bytes]]:
        """`inside` is a command that runs its arguments in another namespace, as root there if `as_root`."""
        log = self.directory / f"sshd-{address}.log"
        sshd = [str(tool("sshd").resolve()), "-D", "-e", "-f", str(self.directory / "sshd_config")]
        with log.open("wb") as output:
            command = [
                *inside,
                *(self._unprivileged() if as_root or os.geteuid() == 0 else ()),
                *sshd,
                "-o",
                f"ListenAddress={address}",
            ]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def listens() -> bool:
            assert process.poll() is None, log.read_text()
            return "Server listening" in log.read_text()

        try:
            wait_until(listens)
            yield process
        finally:
            process.kill()
            process.wait()

    def _unprivileged(self) -> list[str]:
        """As root, sshd wants a system account and directory. In a user namespace it is not root."""
        passwd = self.directory / "passwd"
        passwd.write_text(f"{getpass.getuser()}:*:{_GUEST}:{_GUEST}::{self.directory}:/bin/sh\n")
        # With no group called tty, sshd does not try to give a terminal to a group that is not mapped.
        mounts = 'mount --bind "$0" /etc/passwd && mount --bind /dev/null /etc/group && exec "$@"'
        with_passwd = ["unshare", "--mount", "sh", "-c", mounts, str(passwd)]
        return [*with_passwd, "unshare", f"--map-user={_GUEST}", f"--map-group={_GUEST}"]
