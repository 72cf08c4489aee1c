"""Finds and downloads checkpoints. It runs in any process, and needs no Ray."""
