"""Searches over what-ifs."""
