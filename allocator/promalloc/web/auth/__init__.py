"""Authentication and authorization: tokens, roles, web origins and rate limits."""
