"""Copies and checks the files that a record names."""
