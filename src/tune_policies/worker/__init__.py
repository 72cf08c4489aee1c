"""Runs in a trial's process: holds a best on the node, and writes it in the background."""
