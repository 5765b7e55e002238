"""A small client for the HTTP API. Requests and replies are the API's own JSON."""
