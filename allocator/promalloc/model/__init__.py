"""Plain values that every other package shares: requests, leases, nodes, rules and units."""
