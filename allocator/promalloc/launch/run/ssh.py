"""Starts a shell on a member's machine, locally or through the user's own ssh configuration.

A lease grants an address, but people configure ssh by host name. A node chooses its own name, so a name
cannot be trusted by itself: either the login must connect to the granted address, or the remote machine must
show that it has that address.
"""

import os
import re
import secrets
import selectors
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from promalloc.launch.granted_lease import GrantedLease, GrantedMember, LaunchError, is_host_name
from promalloc.launch.run import wrapper
from promalloc.launch.run.variables import local_login_variables, without_withheld
from promalloc.model.addresses import as_ip, is_loopback
from promalloc.model.units import quoted

# Overrides for interactive settings that would keep a command from running. Each is passed only if the user
# has changed that setting, because an older ssh refuses an option that it does not know.
_NON_INTERACTIVE_SETTINGS = {
    "remotecommand": "none",
    "sessiontype": "default",
    "stdinnull": "no",
    "forkafterauthentication": "no",
    "exitonforwardfailure": "no",  # the user's own login may be holding a forwarded port
}
_ROUTE_KEYS = ("port", "proxyjump", "proxycommand")
_LOGIN_KEYS = (*_ROUTE_KEYS, "user", "identityfile", "identityagent", "hostkeyalias", "userknownhostsfile")
_UNCONFIGURED_HOST = "promalloc.invalid"
_CONNECT_TIMEOUT = 15
_SHORT_CONNECT_TIMEOUT = 5  # used when only the name is configured, so the address may be unreachable
_CONFIG_TIMEOUT = 20


class _HostConfig(NamedTuple):
    """The settings that ssh would use for a destination, as `ssh -G` prints them."""

    destination: str
    settings: dict[str, str]

    @property
    def host(self) -> str:
        return self.settings["hostname"]

    def pick(self, keys: Sequence[str]) -> tuple[str | None, ...]:
        return tuple(map(self.settings.get, keys))


class Login(NamedTuple):
    """One way to log in to a machine, and what the machine must prove before it gets the job."""

    destination: str
    options: tuple[str, ...] = ()
    endpoint: tuple[str | None, ...] = ()  # equal for logins that make the same network connection
    must_have_address: bool = False
    must_have_name: bool = False
    is_plain: bool = True  # equivalent to `ssh DESTINATION`, so an error message can suggest that


class SshClient(NamedTuple):
    """The user's ssh command, and whether to use it for this machine too."""

    ssh: tuple[str, ...]
    always_ssh: bool
    forwards: tuple[tuple[int, int], ...] = ()  # each is a port here, and the node's port that it leads to

    def is_local(self, address: str) -> bool:
        return not self.always_ssh and is_this_machine(address)

    def argv(self, login: Login, command: Sequence[str], with_terminal: bool = False) -> list[str]:
        # The user's options come first, and so take precedence. -T stops a terminal from altering stdin.
        flags, options = ["-T"], ["BatchMode=yes", *login.options]
        if with_terminal:
            flags = ["-tt"]
            options += "EscapeChar=none", "LogLevel=ERROR"
        if self.forwards:  # a shared connection would keep the ports after the job
            options += "ControlPath=none", "ClearAllForwardings=no"
            flags += (f"-Llocalhost:{here}:localhost:{there}" for here, there in self.forwards)
        flags += (word for option in options for word in ("-o", option))
        return [*self.ssh, *flags, "--", login.destination, f"exec {shlex.join(command)}"]

    def logins(self, member: GrantedMember) -> Iterator[Login]:
        """Yields the logins to try, in order. Those sure to reach the granted address come first."""
        address = _host_config(self.ssh, member.address)
        if address is None:  # the command is not OpenSSH, or cannot be run
            yield Login(member.address)
            return
        names = [each for name in _names(member) if (each := _host_config(self.ssh, name))]
        names = [each for each in names if _differ(each, address)]
        configured = [each for each in names if self._is_configured(each)]
        if configured and not self._is_configured(address):
            for name in configured:
                yield from _pinned_login(name, address, _SHORT_CONNECT_TIMEOUT)
            yield _login(address, _SHORT_CONNECT_TIMEOUT)
        else:
            yield _login(address, _CONNECT_TIMEOUT if names else None)
        # Try the short form of a name only if the user has configured it.
        names = [each for each in names if each in configured or each.destination == member.host_name]
        for name in names:
            yield from _pinned_login(name, address, _CONNECT_TIMEOUT)
        if is_loopback(member.address):  # every machine has that address, so it proves nothing
            return
        for name in names:
            yield _login(name, None)._replace(must_have_address=True)
        yield from self._logins_by_other_names(member)

    def _logins_by_other_names(self, member: GrantedMember) -> Iterator[Login]:
        """Yields logins by the address's reverse DNS names, and by the user's aliases for the machine."""
        names = list(dict.fromkeys([*_names(member), *_names_in_dns(member.address)]))
        for name in names:
            if config := _host_config(self.ssh, name):
                yield _login(config, _CONNECT_TIMEOUT)._replace(must_have_address=True)
        labels = set(map(_first_label, names))
        for alias in _aliases(self.ssh):
            named = {_first_label(each) for each in (alias.destination, alias.host) if not as_ip(each)}
            if alias.host == member.address.lower() or named & labels:
                # Behind a jump host, the same private address may belong to a machine of another network.
                is_relayed = any(alias.pick(("proxyjump", "proxycommand")))
                yield _login(alias, None)._replace(must_have_address=True, must_have_name=is_relayed)

    def _is_configured(self, config: _HostConfig) -> bool:
        """Returns whether the destination has its own ssh settings, beyond those of `Host *`."""
        default = _host_config(self.ssh, _UNCONFIGURED_HOST)
        if default is None or config.pick(_LOGIN_KEYS) != default.pick(_LOGIN_KEYS):
            return True
        return config.host != default.host.replace(_UNCONFIGURED_HOST, config.destination.lower())


def _names(member: GrantedMember) -> list[str]:
    """Returns the node's name in full and in short form, if it is a valid host name."""
    name = member.host_name
    return list(dict.fromkeys([name, name.partition(".")[0]])) if name else []


def _names_in_dns(address: str) -> list[str]:
    try:
        name, aliases, _ = socket.gethostbyaddr(address)
    except (OSError, UnicodeError):
        return []
    return [each for each in (name, *aliases, _first_label(name)) if is_host_name(each)]


def _differ(one: _HostConfig, other: _HostConfig) -> bool:
    return one.pick(("hostname", *_LOGIN_KEYS)) != other.pick(("hostname", *_LOGIN_KEYS))


def _login(config: _HostConfig, timeout: int | None) -> Login:
    settings = config.settings
    options = [
        f"{key}={value}"
        for key, value in _NON_INTERACTIVE_SETTINGS.items()
        if settings.get(key, value) != value
    ]
    if timeout and settings.get("connecttimeout", "none") == "none":
        options.append(f"ConnectTimeout={timeout}")  # so that the next login can be tried
    return Login(config.destination, tuple(options), (config.host, *config.pick(_ROUTE_KEYS)))


def _pinned_login(name: _HostConfig, address: _HostConfig, timeout: int) -> Iterator[Login]:
    """Yields a login to the granted address with the user, key and jump host of `name`, if possible."""
    proxy = name.settings.get("proxycommand")
    same_endpoint = _login(name, None).endpoint == _login(address, None).endpoint
    if name.host == address.destination.lower() or (same_endpoint and (not proxy or "%n" not in proxy)):
        yield _login(name, None)
    elif not proxy or "%h" in proxy:
        port = name.settings.get("port", "22")
        known_as = name.settings.get("hostkeyalias") or (
            name.host if port == "22" else f"[{name.host}]:{port}"
        )
        # Require the name's known host key, and never record a new key under that name.
        pinned = (f"HostName={address.destination}", f"HostKeyAlias={known_as}", "StrictHostKeyChecking=yes")
        options = (*_login(name, timeout).options, *pinned, "ControlPath=none")
        endpoint = (address.destination.lower(), *name.pick(_ROUTE_KEYS))
        yield Login(name.destination, options, endpoint, must_have_address=bool(proxy), is_plain=False)


@cache
def _host_config(ssh: tuple[str, ...], destination: str) -> _HostConfig | None:
    settings: dict[str, str] = {}
    for line in _query_ssh(*ssh, "-G", "--", destination).stdout.splitlines():
        key, _, value = line.partition(" ")
        settings[key] = f"{settings[key]}\n{value}" if key in settings else value
    return _HostConfig(destination, settings) if "hostname" in settings else None


@cache
def _aliases(ssh: tuple[str, ...]) -> list[_HostConfig]:
    """Returns the settings of every host that the user's ssh configuration names without a wildcard."""
    log, words = _query_ssh(*ssh, "-G", "-v", "--", _UNCONFIGURED_HOST).stderr, []
    for path in dict.fromkeys(re.findall(r"Reading configuration data ([^\r\n]+)", log)):
        with suppress(OSError):
            lines = re.findall(r"(?im)^\s*Host[\s=]+([^#\n]*)", Path(path).read_text(errors="replace"))
            words += [word.strip('"') for line in lines for word in line.split()]
    hosts = [word for word in dict.fromkeys(words) if re.fullmatch(r"\w[\w.-]*", word, re.ASCII)]
    return [config for host in hosts if (config := _host_config(ssh, host))]


def forget_ssh_configuration() -> None:
    """Makes the next login read the ssh configuration and this machine's addresses again."""
    for cached in (_host_config, _aliases, is_this_machine):
        cached.cache_clear()


def _query_ssh(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_CONFIG_TIMEOUT,
            env=without_withheld(os.environ),
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired):
        return subprocess.CompletedProcess(argv, 1, "", "")


def _identity_script(login: Login, member: GrantedMember) -> str:
    """Returns shell commands that print a machine's names and addresses, for `_is_granted_machine`."""
    if not login.must_have_address:
        return ":"
    lookup = "" if as_ip(member.address) else f"getent ahosts {shlex.quote(member.address)}"
    return (
        'echo "name $(uname -n)"; echo "name $(hostname -f)"; set -- $SSH_CONNECTION; echo "own $3"; '
        "grep -B1 '32 host LOCAL' /proc/net/fib_trie | while read -r _ it _; do echo \"own $it\"; done; "
        'while read -r it _; do echo "own6 $it"; done </proc/net/if_inet6; '
        f'{lookup or ":"} | while read -r it _; do echo "wanted $it"; done'
    )


def _is_granted_machine(login: Login, member: GrantedMember, probe: str) -> bool:
    """Returns whether the output of `_identity_script` came from the machine that was granted."""
    facts: dict[str, set[str]] = {"name": set(), "own": set(), "own6": set(), "wanted": {member.address}}
    for line in probe.splitlines():
        kind, _, value = line.partition(" ")
        facts.get(kind, set()).add(value)

    own = {as_ip(each) for each in facts["own"]} - {None}
    own |= {IPv6Address(int(each, 16)) for each in facts["own6"] if re.fullmatch("[0-9a-f]{32}", each)}
    has_address = any(as_ip(each) in own for each in facts["wanted"])
    # The whole name must match, since many sites have a machine called gpu-1.
    has_address |= member.address.lower() in map(str.lower, facts["name"])
    has_name = _first_label(member.node) in map(_first_label, facts["name"])
    return (has_address or not login.must_have_address) and (has_name or not login.must_have_name)


def _first_label(name: str) -> str:
    return name.partition(".")[0].lower()


@cache
def is_this_machine(host: str) -> bool:
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return False  # ssh may still know the name
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    return any(address in own or is_loopback(address) for address in found)


def check_loopback(lease: GrantedLease, url: str) -> None:
    """Refuses a node whose loopback address means the allocator's machine, unless that is this one."""
    if is_loopback(lease.leader.address) and not is_this_machine(urlsplit(url).hostname or ""):
        raise LaunchError(
            f"Node {quoted(lease.leader.node)} has the address {lease.leader.address}, but the allocator "
            "is on another machine: run this there, or give the node's exporter --address."
        )


_NO_CONNECTION = re.compile(r"connect to host|timed out")


class LoginError(Exception):
    """No shell could be started on a machine. The message says what was tried, and how it failed."""


class Shell(NamedTuple):
    process: subprocess.Popen[bytes]
    warnings: bytes = b""  # what ssh and the login wrote on standard error
    login: Login | None = None  # None for a shell on this machine


class _ProbeResult(NamedTuple):
    text: str | None  # None if the login failed
    errors: bytes


def start_shell(
    ssh_client: SshClient,
    member: GrantedMember,
    command: Sequence[str],
    timeout: float,
    keep_going: Callable[[], bool] = lambda: True,
) -> Shell:
    """Starts a shell on the member's machine, or raises LoginError listing each login that failed.

    `command` must run `wrapper.READ_AND_RUN`. Nothing of the job is sent until the remote machine is known to
    be the granted one.
    """
    if ssh_client.is_local(member.address):
        return Shell(_start(command, local_login_variables()))
    failures: dict[str, str] = {}
    tried, unreachable, wrong_machine = set(), set(), set()
    for login in ssh_client.logins(member):
        key = login.destination, login.is_plain
        if not keep_going():
            break
        if key in tried or login.endpoint in unreachable:
            continue
        tried.add(key)
        process = _start(ssh_client.argv(login, command), without_withheld(os.environ))
        probe = _probe(process, _identity_script(login, member), timeout, keep_going)
        if probe.text is not None and _is_granted_machine(login, member, probe.text):
            return Shell(process, probe.errors, login)
        kill_shell(process)
        failure = _describe_failure(login, member, probe)
        if probe.text is not None:
            wrong_machine.add(login.destination)
        elif _NO_CONNECTION.search(failure):
            unreachable.add(login.endpoint)
        if login.is_plain:
            failures[login.destination] = failure
    advice = (
        " or ".join(f"`ssh {each}`" for each in failures if each not in wrong_machine)
        or f"`ssh {member.address}`"
    )
    details = "".join(f". ssh {each}: {failure}" for each, failure in failures.items())
    raise LoginError(f"it cannot be reached: check that {advice} works with no prompt{details}")


def _start(argv: Sequence[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    try:
        # A new session keeps Ctrl-C from reaching the job directly, since we forward it.
        return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True)
    except OSError as error:
        raise LoginError(f"{argv[0]} cannot be run: {error.strerror}") from None


def _probe(
    process: subprocess.Popen[bytes], script: str, timeout: float, keep_going: Callable[[], bool]
) -> _ProbeResult:
    """Runs `script` in a newly started shell and returns its output. The shell then waits for the job."""
    assert process.stdin and process.stdout and process.stderr
    mark = secrets.token_hex(8)  # separates our output from that of the login scripts
    with suppress(OSError):
        line = f"echo {mark}; {{ {script}; }} 2>/dev/null; echo {mark}; {wrapper.READ_AND_RUN}\n"
        os.write(process.stdin.fileno(), line.encode())
    output, errors = bytearray(), bytearray()
    deadline, exited = time.monotonic() + timeout, False
    with selectors.PollSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ, output)
        pipes.register(process.stderr, selectors.EVENT_READ, errors)
        while not exited and keep_going():
            exited = process.poll() is not None
            for key, _ in pipes.select(0.2 if pipes.get_map() and not exited else 0.01):
                data = os.read(key.fd, 1 << 16)
                key.data.extend(data)
                if not data:
                    pipes.unregister(key.fd)
            if len(parts := output.decode(errors="replace").split(f"{mark}\n")) > 2:
                return _ProbeResult(parts[1], bytes(errors))
            if time.monotonic() > deadline:
                return _ProbeResult(
                    None, bytes(errors) + f"\nthe login timed out after {timeout:g} s".encode()
                )
    return _ProbeResult(None, bytes(errors))


def _describe_failure(login: Login, member: GrantedMember, probe: _ProbeResult) -> str:
    if probe.text is not None:
        if login.must_have_name:
            return (
                f"it goes through a jump host, so the machine must have both the granted address "
                f"{member.address} and the host name {member.node}. Or add a Host block for {member.node}"
            )
        return f"that is another machine, which does not have the granted address {member.address}"
    lines = [
        line.strip(" .") for line in probe.errors.decode(errors="replace").splitlines() if line.strip(" .@")
    ]
    return "; ".join(lines[-2:]) or "it failed with no message"


def kill_shell(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with process:  # closes its pipes
        pass
