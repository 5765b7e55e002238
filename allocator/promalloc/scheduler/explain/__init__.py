"""Explains why a request does not fit and suggests one that does, in a reply of bounded size."""
