"""Time, chance and threads."""
