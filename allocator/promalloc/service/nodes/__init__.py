"""Keeps the nodes up to date: telemetry, the inventory, probes, newcomers and events."""
