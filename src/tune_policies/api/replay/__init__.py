"""Feeds a finished experiment's results to the rules of a live run. It writes nothing there."""
