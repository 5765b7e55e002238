from contextlib import ExitStack, closing
from itertools import count

import pytest

from tests.telemetry.proxy import running_proxy
from tests.telemetry.reader import Reader, rules_for


@pytest.fixture
def make_reader(tmp_path):
    numbers = count()
    with ExitStack() as stack:

        def make(telemetry, rules=None, **options):
            reader = Reader(tmp_path / f"reader-{next(numbers)}", telemetry, rules or rules_for(), **options)
            return stack.enter_context(closing(reader))

        yield make


@pytest.fixture
def proxy(prometheus):
    """In front of the `prometheus` fixture of the test's own file."""
    with running_proxy(prometheus.url) as running:
        yield running
