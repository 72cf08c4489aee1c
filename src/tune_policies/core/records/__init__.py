"""What is stored: its types, paths and JSON."""
