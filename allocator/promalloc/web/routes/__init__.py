"""The API's routes, one module for each subject. See route.py for how a route is declared."""
