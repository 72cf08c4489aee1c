"""Prunes and verifies an experiment."""
