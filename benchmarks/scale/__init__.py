"""Measures how grants slow down as the fleet grows and fills."""
