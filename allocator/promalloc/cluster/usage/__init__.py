"""Works out from telemetry whether each lease runs, what it uses, and when it may end."""
