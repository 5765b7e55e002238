"""Implements --mdns. It needs the optional zeroconf package, so it is imported only for that flag."""

import hashlib
import ipaddress
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from zeroconf import InterfaceChoice, ServiceInfo, Zeroconf

from promalloc_exporter import names
from promalloc_exporter.host.address import default_address
from promalloc_exporter.text import describe_error

log = logging.getLogger(__name__)

CHECK_SECONDS = 10.0
RETRY_SECONDS = 1.0
SHUTDOWN_TIMEOUT_SECONDS = 3.0


@contextmanager
def advertising(node: str, job_address: str | None, listen_host: str, port: int) -> Iterator[None]:
    """Advertises this exporter on the LAN, from a background thread, until the block ends."""
    stop = threading.Event()

    def address() -> str:
        if ipaddress.ip_address(listen_host).is_unspecified:
            with suppress(ValueError):  # --address was not given, or is a host name
                return str(ipaddress.ip_address(job_address or ""))
        return default_address(listen_host)

    thread = threading.Thread(
        target=_keep_advertising, args=(node, address, listen_host, port, stop), name="mdns", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(SHUTDOWN_TIMEOUT_SECONDS)


def _keep_advertising(
    node: str, address: Callable[[], str], listen_host: str, port: int, stop: threading.Event
) -> None:
    """Registers the service, and registers it again after a failure or a change of address.

    The exporter may start before the network is up, and DHCP may change the address later.
    """
    last_problem = ""
    while not stop.is_set():
        try:
            current = address()
            if ipaddress.ip_address(current).is_loopback:
                raise OSError("this machine has no address on a network")
            one_interface = current == listen_host and ":" not in current
            with Zeroconf([current] if one_interface else InterfaceChoice.All) as zeroconf:
                # Skip the probe for name conflicts: after a crash it would find our own stale record.
                zeroconf.register_service(service_info(node, current, port), cooperating_responders=True)
                log.info("advertising %s, port %d, by mDNS", current, port)
                last_problem = ""
                while not stop.wait(CHECK_SECONDS) and address() == current:
                    pass
        except Exception as error:
            if describe_error(error) != last_problem:
                last_problem = describe_error(error)
                log.warning("cannot advertise by mDNS, and will retry: %s", last_problem)
            stop.wait(RETRY_SECONDS)


def service_info(node: str, address: str, port: int) -> ServiceInfo:
    """Returns the mDNS record that advertises an exporter."""
    # The digest tells apart two machines with one node name, and avoids the host's own mDNS name.
    digest = hashlib.sha256(f"{node} {address} {port}".encode()).hexdigest()[:12]
    label = f"{re.sub(r'[^A-Za-z0-9]+', '-', node)[:40]}-{digest}".lstrip("-")
    return ServiceInfo(
        names.MDNS_SERVICE,
        f"{label}.{names.MDNS_SERVICE}",
        port=port,
        properties={names.MDNS_NODE_KEY: node},
        server=f"{label}.local.",
        parsed_addresses=[address],
    )
