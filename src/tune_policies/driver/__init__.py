"""Handles Tune's events on the driver."""
