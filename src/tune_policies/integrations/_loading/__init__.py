"""Finding, averaging and resuming what a PyTorch checkpoint holds."""
