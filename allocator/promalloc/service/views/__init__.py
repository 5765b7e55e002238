"""Read-only views of the published state."""
