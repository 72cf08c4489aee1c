"""Prunes, verifies and recovers an experiment."""
