"""One collector per file. Each turns one source into series."""
