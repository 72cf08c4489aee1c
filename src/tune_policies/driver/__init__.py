"""Runs in Tune's driver. It turns Tune's events into the core's, and carries out its commands."""
