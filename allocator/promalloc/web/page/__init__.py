"""The status page: its routes, the JSON that it draws, and its static files."""
