"""Leases, inventory and drains in a database. It has the last word on what is granted."""
