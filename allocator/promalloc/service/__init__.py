"""The running allocator: one writer, the state that it publishes, background loops and read-only views."""
