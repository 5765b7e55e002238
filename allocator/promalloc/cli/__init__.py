"""The `promalloc` command. The server is imported only by the commands that run it."""
