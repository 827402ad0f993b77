"""The `%memprofile` magic."""
