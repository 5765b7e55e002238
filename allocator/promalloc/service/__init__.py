"""The running allocator: it joins rules, telemetry and the store to the core's decisions."""
