from promalloc.service.ledger import Ledger

PRUNE_INTERVAL = 600.0


class Pruner:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def prune(self) -> None:
        pass
