"""Finds the nodes and cards that the words of the status page's filter describe."""

from collections.abc import Iterator, Mapping

import numpy as np

from promalloc.core.catalog import Catalog
from promalloc.core.fleet import Fleet
from promalloc.core.lease import Lease
from promalloc.core.node import Machine
from promalloc.core.selectors import Mask


class Index:
    """Holds the text that changes only with the catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.simulated = sum(machine.labels.get("simulated") == "true" for machine in catalog.machines)
        self._slot_of = {gpu.uuid: slot for slot, gpu in enumerate(catalog.gpus)}
        self._node_texts = [_describe(machine).casefold() for machine in catalog.machines]
        self._card_texts = [f" {gpu.model} {gpu.uuid}".casefold() for gpu in catalog.gpus]

    def slots_of(self, lease: Lease) -> list[int]:
        slot_of = self._slot_of
        return [slot_of[gpu.uuid] for member in lease.members for gpu in member.gpus if gpu.uuid in slot_of]

    def search(self, text: str, fleet: Fleet, leases: Mapping[str, Lease]) -> tuple[Mask, Mask]:
        """The nodes that have every word, and the cards that have each one themselves or on their node."""
        nodes, cards = np.ones(len(self.catalog), np.bool_), np.ones(len(self.catalog.gpus), np.bool_)
        words = set(text.casefold().split())
        node_texts, card_texts = self._texts(fleet, leases) if words else ([], [])
        for word in words:
            on_node = np.array([word in each for each in node_texts], np.bool_)
            on_card = np.array([word in each for each in card_texts], np.bool_)
            nodes &= on_node
            cards &= on_card | on_node[self.catalog.row_of_slot]
        return nodes, cards

    def _texts(self, fleet: Fleet, leases: Mapping[str, Lease]) -> tuple[list[str], list[str]]:
        nodes, cards = self._node_texts.copy(), self._card_texts.copy()
        for row, reason in fleet.drains.items():
            nodes[row] += f" {reason.casefold()}"
        for uuid, text in _card_notes(fleet):
            if uuid in self._slot_of:
                cards[self._slot_of[uuid]] += f" {text.casefold()}"
        for lease in leases.values():
            if not lease.live:
                continue
            request = lease.request
            text = f" {lease.id} {request.user} {request.job or ''}".casefold()
            for member in lease.members:
                if not member.gpus and member.node in self.catalog.row_of:
                    nodes[self.catalog.row_of[member.node]] += text
            for slot in self.slots_of(lease):
                cards[slot] += text
        return nodes, cards


def _describe(machine: Machine) -> str:
    labels = (f"{key}={value}" for key, value in machine.labels.items())
    return " ".join((machine.spec.name, machine.spec.address, *labels))


def _card_notes(fleet: Fleet) -> Iterator[tuple[str, str]]:
    """By UUID: the reasons of drains, faults, and the users who have processes there."""
    yield from fleet.card_drains.items()
    for standing in fleet.standings:
        for uuid, reading in standing.sample.gpus.items() if standing.sample else ():
            if reading.uses or reading.faults:
                yield uuid, " ".join((*reading.faults, *(use.user for use in reading.uses)))
