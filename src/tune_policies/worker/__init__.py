"""Runs in a trial or in a worker of Ray Train. It decides whether to save, holds and writes."""
