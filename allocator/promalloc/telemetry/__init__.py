"""From Prometheus, or from the exporters themselves, to a Snapshot."""
