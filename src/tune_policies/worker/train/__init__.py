"""Joins a run of Ray Train to the trial that started it."""
