"""Tries a rules file before it is in force: what in it looks wrong, and what it would change."""
