"""The files that `promalloc init` writes."""
