"""The save, keep and stop rules. They are pure: they use no Ray, no files and no clock."""
