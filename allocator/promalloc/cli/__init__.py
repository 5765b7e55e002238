"""The `promalloc` command. Commands import the server only when they need it, to start quickly."""
