import time


class SteadyClock:
    """Unix time that never runs backwards, since that would make an old sample look new."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        wall, steady = time.time(), time.monotonic()
        self._offset = max(self._offset, wall - steady)
        return steady + self._offset
