from promalloc.service.ledger import Ledger

METER_INTERVAL = 60.0


class Meter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def count(self) -> None:
        pass
