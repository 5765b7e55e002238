"""Background work on leases, usage totals, the packing model and the clock."""
