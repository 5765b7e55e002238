"""The promalloc node exporter. Its command line and its metrics are public; its Python names are not."""

__version__ = "0.1.0"
