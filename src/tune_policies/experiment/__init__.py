"""An experiment or a mirror on storage: its format, and writing, reading and pruning it."""
