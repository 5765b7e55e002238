"""Measures how much GPU `pack` grants on production traces. docs/packing.md has the method."""
