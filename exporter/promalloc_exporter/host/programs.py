"""Recognises programs, such as helpers and idle login shells, by name.

It uses only a process's name and command line, which every user may read.
"""

import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

MAX_COMM_LENGTH = 15

_SHELLS = frozenset(
    {"sh", "ash", "bash", "rbash", "dash", "zsh", "fish", "ksh", "ksh93", "mksh", "csh", "tcsh", "nu"}
)
_OPTIONS_WITH_A_VALUE = frozenset({"--rcfile", "--init-file", "--init-command", "-o", "+o", "-O", "+O"})


class Program(NamedTuple):
    """A process's name and its first arguments."""

    comm: str
    """The name of the executed file, which the kernel cuts to MAX_COMM_LENGTH characters."""
    arguments: tuple[str, ...]

    @classmethod
    def parse(cls, comm: bytes, cmdline: bytes) -> "Program":
        # Only the first arguments are needed, and a command line may be very long.
        arguments = cmdline[:1024].decode(errors="replace").rstrip("\0").split("\0")
        return cls(comm.decode(errors="replace"), tuple(arguments[:16]))

    @property
    def first_argument_name(self) -> str:
        """Returns the file name in the first argument, even if the program joined all arguments into it."""
        return self.arguments[0].partition(" ")[0].rpartition("/")[2]

    @property
    def file_name(self) -> str | None:
        """Returns the program's whole file name, or None if only its start is known."""
        if len(self.comm) < MAX_COMM_LENGTH:
            return self.comm
        # A script's path is the second argument, after its interpreter.
        names = [self.first_argument_name, *(each.rpartition("/")[2] for each in self.arguments[:2])]
        return next((name for name in names if name.startswith(self.comm)), None)


class ProgramList:
    """A list of file names and globs, for tests of the form `program in programs`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = tuple(patterns)
        self._whole_name = re.compile("|".join(map(fnmatch.translate, self._patterns)) or "(?!)")

    def __contains__(self, program: Program) -> bool:
        name = program.file_name
        if name is None and any(pattern.startswith(program.comm) for pattern in self._patterns):
            return True
        # The first argument is the name that nvidia-smi shows. It differs under a wrapper, as on NixOS.
        return any(map(self._whole_name.match, (name or program.comm, program.first_argument_name)))


_SESSION_PROGRAMS = ProgramList(
    (
        # Ways to log in, and to stay logged in
        *("sshd", "sshd:", "sshd-session", "sshd-auth", "dropbear", "mosh-server", "etterminal", "login"),
        *("agetty", "su", "sudo", "doas", "runuser", "tmux", "tmux: *", "screen", "SCREEN", "zellij"),
        "dtach",
        # Daemons that a login or a shell's start-up file starts
        *("systemd", "(sd-pam)", "dbus-daemon", "dbus-broker", "dbus-broker-launch", "dbus-launch"),
        *("ssh-agent", "gpg-agent", "scdaemon", "dirmngr", "keyboxd", "gnome-keyring-daemon"),
        *("gcr-ssh-agent", "krenew", "gitstatusd*", "pipewire", "pipewire-*", "wireplumber", "pulseaudio"),
        *("mpris-proxy", "gvfsd", "gvfsd-*", "gvfs-*", "xdg-*-portal*", "xdg-permission-store"),
        *("fusermount3", "dconf-service", "at-spi*", "goa-daemon", "goa-identity-service", "tracker-miner-*"),
        *("localsearch-3", "snapd-desktop-integration", "gnome-session-*", "gnome-terminal-server"),
        *("gsd-*", "ibus-*"),
    )
)


def is_idle_login(program: Program) -> bool:
    """Returns whether this is a shell that waits for commands, or one of a login session's own daemons."""
    if program.comm in _SHELLS:
        return _is_interactive(program.arguments[1:])
    return program in _SESSION_PROGRAMS


def _is_interactive(arguments: tuple[str, ...]) -> bool:
    remaining, letters = iter(arguments), ""
    for argument in remaining:
        if argument in _OPTIONS_WITH_A_VALUE:
            next(remaining, None)
        elif not argument.startswith(("-", "+")) or argument.startswith("--command"):
            return False  # a script, or the text of -c
        elif not argument.startswith("--"):
            letters += argument
    return "s" not in letters or "i" in letters  # -s runs a script from standard input
