"""Reads the nodes' metrics, from Prometheus or straight from the exporters, into a Snapshot.

A `Source` (prometheus.py or direct.py) fetches each target's newest `Scrape` and gives it to that `Target`.
The target has assembler.py turn it into the node's hardware and sample, and keeps the last complete result.
"""
