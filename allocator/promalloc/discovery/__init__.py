"""Hears of exporters on the LAN."""
