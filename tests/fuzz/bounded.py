import time
from contextlib import contextmanager


@contextmanager
def cpu_seconds(most):
    """CPU time, so that a busy machine makes no finding."""
    started = time.thread_time()
    yield
    assert (took := time.thread_time() - started) < most, f"it took {took:.2f} s"
