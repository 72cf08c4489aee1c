"""Decides which checkpoints stay, without I/O."""
