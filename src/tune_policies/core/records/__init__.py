"""The plain types of what is recorded, and the paths at which it is stored."""
