"""Copying and writing a PyTorch model's state."""
