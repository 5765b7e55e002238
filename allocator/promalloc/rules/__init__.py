"""From the operators' YAML file to a Policy."""
