"""Finds and downloads checkpoints."""
