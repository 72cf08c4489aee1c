"""Finds, before Ray starts, what would kill a sweep."""
