"""Listens for the exporters that advertise themselves by mDNS."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psutil
from zeroconf import ServiceInfo, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo

from promalloc.model.addresses import unmapped_ip
from promalloc_exporter.names import MDNS_NODE_KEY, MDNS_SERVICE

log = logging.getLogger(__name__)

REPEAT_SECONDS = 60.0
NETWORK_CHECK_SECONDS = 10.0
ANSWER_MILLISECONDS = 3000
MAX_SERVICES = 10_000
MAX_NAME = 253

OnDiscovery = Callable[[str, str, int], None]


@contextmanager
def browsing(found: OnDiscovery) -> Iterator[None]:
    """Calls `found(node, ip, port)` for each exporter heard, and about every minute while it is there.

    The calls come from other threads, one at a time. Raises OSError if mDNS cannot be listened to.
    """
    stop, addresses = threading.Event(), _own_addresses()
    with ExitStack() as session:
        session.enter_context(_listening(found))
        follower = threading.Thread(
            target=_follow_network, args=(session, addresses, found, stop), name="mdns", daemon=True
        )
        follower.start()
        try:
            yield
        finally:
            stop.set()
            follower.join()


def _follow_network(
    session: ExitStack, addresses: set[str], found: OnDiscovery, stop: threading.Event
) -> None:
    """Restarts the listener whenever this machine's addresses change.

    zeroconf listens only on the interfaces that it finds when it starts, and at boot there may be none.
    """
    while not stop.wait(NETWORK_CHECK_SECONDS):
        try:
            if (current := _own_addresses()) != addresses:
                addresses = current
                session.close()
                session.enter_context(_listening(found))
        except OSError as error:
            log.warning("cannot listen to mDNS until this machine's addresses change again: %s", error)


def _own_addresses() -> set[str]:
    entries = (entry for each in psutil.net_if_addrs().values() for entry in each)
    return {entry.address for entry in entries if entry.family == socket.AF_INET}


@contextmanager
def _listening(found: OnDiscovery) -> Iterator[None]:
    try:
        zeroconf = Zeroconf()
    except RuntimeError as error:  # no interface has an address
        raise OSError(str(error)) from error
    with zeroconf:
        assert zeroconf.loop
        browser = _Browser(zeroconf, found)
        asyncio.run_coroutine_threadsafe(browser.start(), zeroconf.loop).result()
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(browser.stop(), zeroconf.loop).result()


class _Browser:
    """Follows each service in its own task on zeroconf's event loop, so a silent one delays no other."""

    def __init__(self, zeroconf: Zeroconf, found: OnDiscovery) -> None:
        self._zeroconf = zeroconf
        self._found = found
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._reporting = threading.Lock()
        self._stopped = False

    async def start(self) -> None:
        self._browser = AsyncServiceBrowser(self._zeroconf, MDNS_SERVICE, handlers=[self._changed])

    async def stop(self) -> None:
        await self._browser.async_cancel()
        for follower in self._followers.values():
            follower.cancel()
        await asyncio.gather(*self._followers.values(), return_exceptions=True)
        with self._reporting:
            self._stopped = True

    def _changed(self, name: str, state_change: ServiceStateChange, **_: object) -> None:
        if earlier := self._followers.pop(name, None):
            earlier.cancel()
        if state_change is not ServiceStateChange.Removed and len(self._followers) < MAX_SERVICES:
            self._followers[name] = asyncio.create_task(self._follow(name))

    async def _follow(self, name: str) -> None:
        while True:
            # Make a new object each time, because an old one would answer from its cache.
            info = AsyncServiceInfo(MDNS_SERVICE, name)
            if await info.async_request(self._zeroconf, ANSWER_MILLISECONDS) and (heard := exporter_of(info)):
                await asyncio.to_thread(self._report, *heard)
            await asyncio.sleep(REPEAT_SECONDS)

    def _report(self, node: str, ip: str, port: int) -> None:
        with self._reporting:
            try:
                if not self._stopped:
                    self._found(node, ip, port)
            except Exception as error:
                log.warning("cannot record the exporter at %s, heard by mDNS: %s", ip, error)


def exporter_of(info: ServiceInfo) -> tuple[str, str, int] | None:
    """Returns the node name, address and port of an advertised exporter, or None if they are implausible.

    Anyone on the LAN can advertise anything, so nothing in the record is trusted.
    """
    try:
        node = (info.properties.get(MDNS_NODE_KEY.encode()) or b"").decode()
    except UnicodeDecodeError:
        return None
    addresses = [text for text in info.parsed_addresses() if _is_remote(text)]
    if 0 < len(node) <= MAX_NAME and node.isprintable() and addresses and info.port:
        return node, addresses[0], info.port
    return None


def _is_remote(text: str) -> bool:
    ip = unmapped_ip(text)
    return not (ip.is_loopback or ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved)
