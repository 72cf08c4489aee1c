"""Pure rules: no Ray, no files, no clock."""
