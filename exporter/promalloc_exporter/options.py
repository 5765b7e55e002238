"""Parses and validates the exporter's command line."""

import argparse
import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import SplitResult, urlsplit

from promalloc_exporter import __version__, names
from promalloc_exporter.access import Subnet
from promalloc_exporter.text import MAX_TEXT_LENGTH, is_plain_text

PROGRAM = "promalloc-exporter"
MAX_MDNS_NODE_BYTES = 255 - len(f"{names.MDNS_NODE_KEY}=")

_HOST_NAME = re.compile(r"(?![0-9.]+$)[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")
_LISTEN = re.compile(r"(?:\[(?P<ipv6>[^]]*:[^]]*)\]|(?P<host>[^:]*)):(?P<port>[0-9]{1,5})")
_LABEL_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]{0,62}")


@dataclass(frozen=True)
class ExporterOptions:
    """The parsed command line. Each field is described by its flag's help text in `_parser`."""

    listen: tuple[str, int]
    node: str
    address: str | None
    labels: list[tuple[str, str]]
    disk: Path
    limits: str
    state_dir: Path
    resident: Path
    fault_xids: frozenset[int]
    helpers: list[str]
    clear_fault: str | None
    announce: SplitResult | None
    token_file: Path | None
    ca_file: Path | None
    allow: list[Subnet]
    scrape_token_file: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    mdns: bool
    action: str | None
    reason: str | None
    offline: bool


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: {message} (see --help)\n")


def parse_options(arguments: Sequence[str] | None) -> ExporterOptions:
    """Parses the arguments, or those of the process if None. Exits with a one-line error if any is bad."""
    parser = _parser()
    parsed = parser.parse_args(arguments)
    parsed.resident = parsed.resident or parsed.state_dir / "resident"
    options = ExporterOptions(**vars(parsed))
    keys = [key for key, _ in options.labels]
    for key in keys:
        if keys.count(key) > 1:
            parser.error(f"argument --label: {key!r} is given twice; each key can have only one value")
    # With argparse's `choices`, `--lisen x` would be reported as a bad action x, not as an unknown flag.
    if options.action not in (None, "withdraw", "rejoin"):
        parser.error(f"expected withdraw, rejoin or a flag, not {options.action!r}")
    if options.reason is not None and options.action != "withdraw":
        parser.error("argument --reason: allowed only with withdraw")
    if options.offline and not options.action:
        parser.error("argument --offline: allowed only with withdraw or rejoin")
    if options.clear_fault is not None and options.action:
        parser.error(f"argument --clear-fault: run it and {options.action} as two commands")
    if options.token_file and not options.announce:
        parser.error("argument --token-file: needs --announce; to protect scrapes, use --scrape-token-file")
    if options.ca_file and not (options.announce and options.announce.scheme == "https"):
        parser.error("argument --ca-file: needs an --announce URL that begins with https://")
    if options.mdns and len(options.node.encode()) > MAX_MDNS_NODE_BYTES:
        parser.error(f"argument --mdns: give --node a name of at most {MAX_MDNS_NODE_BYTES} bytes")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(
        prog=PROGRAM,
        description="Serves Prometheus metrics about this machine's GPUs, CPUs and RAM, and who uses them.",
        allow_abbrev=False,
    )
    flag = parser.add_argument
    flag(
        "action",
        nargs="?",
        metavar="withdraw|rejoin",
        help="tell the running exporter to take this machine out of service, or to put it back, and exit",
    )
    flag("--version", action="version", version=f"{PROGRAM} {__version__}")
    flag(
        "--listen",
        metavar="HOST:PORT",
        type=parse_listen,
        default=f"0.0.0.0:{names.DEFAULT_PORT}",
        help="where to serve /metrics (default: %(default)s)",
    )
    flag(
        "--node",
        metavar="NAME",
        type=parse_text,
        default=socket.gethostname(),
        help="the node's name, unique in the cluster (default: the host name)",
    )
    flag(
        "--address",
        metavar="IP",
        type=parse_address,
        help="the address at which jobs on other nodes reach this one "
        "(default: the address in --listen, or else that of the interface with the default route)",
    )
    flag(
        "--label",
        dest="labels",
        metavar="KEY=VALUE",
        type=parse_label,
        action="append",
        default=[],
        help="a node label that rules and requests can select by; may be repeated",
    )
    flag(
        "--disk",
        metavar="PATH",
        type=_existing_path,
        default="/",
        help="report the space on the file system that holds this path (default: %(default)s)",
    )
    flag(
        "--limits",
        choices=["container", "cgroup", "host"],
        default="container",
        help="which CPU and RAM totals to report: the limits of the container, if there is one (default), "
        "the limits of the exporter's own cgroup, or the whole host's",
    )
    flag(
        "--state-dir",
        metavar="DIR",
        type=Path,
        default=_default_state_dir(),
        help="where to save GPU faults and whether the machine is withdrawn (default: %(default)s)",
    )
    flag(
        "--resident",
        metavar="PATH",
        type=_nonempty_path,
        help="a file that lists the models loaded on this node, one per line, or a directory of such files; "
        "read at each scrape (default: the path `resident` in the state directory)",
    )
    flag(
        "--fault-xids",
        metavar="N,N,...",
        type=parse_xids,
        default=names.HARDWARE_XIDS,
        help="the NVIDIA Xid error codes that mark a GPU as faulty (default: %(default)s)",
    )
    flag(
        "--helper",
        dest="helpers",
        metavar="NAME",
        type=parse_program_name,
        action="append",
        default=[],
        help="do not count a GPU as busy for running the program with this file name, as is already done "
        "for the usual desktop programs; may contain wildcards, and may be repeated",
    )
    flag(
        "--clear-fault",
        metavar="UUID|INDEX|all",
        help="clear a GPU's faults and exit; a running exporter sees it at its next scrape",
    )
    flag(
        "--announce",
        metavar="URL",
        type=parse_allocator_url,
        help="register the node with the allocator at this URL, at start-up and about every minute",
    )
    flag(
        "--token-file",
        metavar="FILE",
        type=Path,
        help="with --announce: a file that holds a node token, read before each announcement "
        "(default: the token in $PROMALLOC_TOKEN)",
    )
    flag(
        "--ca-file",
        metavar="FILE",
        type=Path,
        help="with --announce: the CA that signed the allocator's certificate (default: the system's CAs)",
    )
    flag(
        "--allow",
        metavar="SUBNET",
        type=parse_subnet,
        action="append",
        default=[],
        help="allow scrapes from this address or subnet, in addition to loopback, private addresses and "
        "this machine's own subnets; may be repeated",
    )
    flag(
        "--scrape-token-file",
        metavar="FILE",
        type=Path,
        help="serve metrics only to callers that send the token in this file, which is read at each scrape",
    )
    flag(
        "--tls-cert", metavar="FILE", type=Path, help="serve HTTPS with this certificate chain, in PEM format"
    )
    flag("--tls-key", metavar="FILE", type=Path, help="the certificate's private key; may be the same file")
    flag("--mdns", action="store_true", help="advertise the node on the LAN; needs the `mdns` extra")
    flag("--reason", metavar="TEXT", type=parse_text, help="with withdraw: the reason to show to users")
    flag(
        "--offline",
        action="store_true",
        help="with withdraw or rejoin: make the change even if no exporter is running",
    )
    return parser


def _default_state_dir() -> Path:
    # Path.expanduser raises for a user without a home, which a container often has.
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    # Nodes often share a home directory, and must not share their lists of GPUs.
    return Path(home, PROGRAM, socket.gethostname())


def parse_listen(text: str) -> tuple[str, int]:
    """Returns the host and port of HOST:PORT. An empty host means every IPv4 address."""
    match = _LISTEN.fullmatch(text)
    if match and int(match["port"]) <= 65535:
        host = match["ipv6"] or match["host"] or "0.0.0.0"
        if _is_host(host):
            return host, int(match["port"])
    raise argparse.ArgumentTypeError(
        f"expected HOST:PORT, such as 0.0.0.0:{names.DEFAULT_PORT} or [::]:{names.DEFAULT_PORT}, not {text!r}"
    )


def parse_address(text: str) -> str:
    if not _is_host(text):
        raise argparse.ArgumentTypeError(f"expected an IP address or host name, with no port, not {text!r}")
    return text


def parse_subnet(text: str) -> Subnet:
    try:
        return ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected one IP address or subnet, such as 198.51.100.0/24, not {text!r}"
        ) from None


def parse_text(text: str) -> str:
    if not is_plain_text(text):
        raise argparse.ArgumentTypeError(
            f"expected 1 to {MAX_TEXT_LENGTH} printable characters, not {text!r}"
        )
    return text


def parse_allocator_url(text: str) -> SplitResult:
    """Parses the URL of --announce, in which http:// may be left out."""
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if (
            re.fullmatch(r"[^@?#]+", text)
            and re.fullmatch(r"[!-~]+", text)
            and url.scheme in ("http", "https")
            and _is_host(url.hostname or "")
            and url.port != 0
        ):
            return url
    # The text is not repeated, as it may hold a password.
    raise argparse.ArgumentTypeError(
        "expected the allocator's URL, such as http://head:10836, with no user, password or query"
    )


def parse_label(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not _LABEL_KEY.fullmatch(key) or not is_plain_text(value):
        raise argparse.ArgumentTypeError(
            f"expected KEY=VALUE, such as rack=r1, with a key of letters, digits and _./- "
            f"and a value of 1 to {MAX_TEXT_LENGTH} printable characters, not {text!r}"
        )
    return key, value


def parse_program_name(text: str) -> str:
    """Returns the file name alone, since people paste the whole path from nvidia-smi."""
    name = text.strip().rpartition("/")[2]
    if not is_plain_text(name) or "," in name or not name.strip("*?"):
        raise argparse.ArgumentTypeError(
            f"expected one program's file name, such as ollama or 'viewer-*', not {text!r}"
        )
    return name


def parse_xids(text: str) -> frozenset[int]:
    codes = [code.strip() for code in text.split(",")] if text else []
    if not all(re.fullmatch(r"[0-9]{1,6}", code) for code in codes):
        raise argparse.ArgumentTypeError(f"expected comma-separated numbers, such as 48,79, not {text!r}")
    return frozenset(map(int, codes))


def _nonempty_path(text: str) -> Path:
    # An unset shell variable would otherwise publish the files of the working directory.
    if not text:
        raise argparse.ArgumentTypeError("expected a file or directory, not an empty path")
    return Path(text)


def _existing_path(text: str) -> Path:
    try:
        os.statvfs(text)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error.strerror}; give a path that exists") from None
    return Path(text)


def _is_host(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return bool(_HOST_NAME.fullmatch(text))
    return bool(re.fullmatch(r"[\w:.%-]+", text, re.ASCII))  # ipaddress accepts any text as an IPv6 zone
