"""The HTTP API and the status page. A route parses its request, calls the service, and renders the result."""
