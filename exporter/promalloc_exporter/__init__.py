"""The promalloc node exporter, which serves a machine's GPUs, CPUs and RAM as Prometheus metrics.

A scrape arrives at `server`, and `scraper` runs each of the `collectors`, which read the machine through
`gpu` and `host`. `cli` wires them together. The command line and the metrics are public; the Python names are
not.
"""

__version__ = "0.1.0"
