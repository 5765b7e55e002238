"""The collectors, each of which turns one source into metrics. `scraper.Collector` is their interface."""
