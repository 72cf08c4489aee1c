"""Turns plain events into log lines and plots."""
