"""How much of a fleet's GPU `pack` gives out, on production traces. docs/packing.md has the method."""
