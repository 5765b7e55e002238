"""Loads the operators' YAML rules file into a Policy."""
