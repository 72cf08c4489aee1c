"""Every use of the private parts of Ray."""
