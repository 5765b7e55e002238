"""Works out what the cluster has and what is free, as pure functions of telemetry and leases."""
