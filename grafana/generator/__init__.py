"""Generates `grafana/dashboards/`. Run `python -m grafana.generator` from the repository's root."""
