"""The HTTP API: it parses, calls the service, and renders."""
