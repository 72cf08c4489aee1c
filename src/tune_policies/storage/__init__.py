"""Records, reading and background copies. Nothing here imports Ray until asked to."""
