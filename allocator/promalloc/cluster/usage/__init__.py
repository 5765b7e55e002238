"""What telemetry shows of each lease: whether it runs, what it uses, and when it may end."""
