"""Tables and findings, as pure functions of a trace."""
