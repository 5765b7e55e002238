"""SQLite and PostgreSQL behind one interface, and the `--db` values that name them."""
