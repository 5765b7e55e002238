"""The JSON of the API: pydantic models parse requests, and TypedDicts describe replies.

mypy checks the functions that render replies against the TypedDicts. /openapi.json is made from both kinds,
so their class names and docstrings are public.
"""
