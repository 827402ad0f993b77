"""The record of a step, as plain data."""
