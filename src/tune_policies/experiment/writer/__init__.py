"""Records, copies and deletes checkpoints in the background."""
