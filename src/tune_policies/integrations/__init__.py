"""Helpers for frameworks. Each module imports its framework; the package imports none."""
