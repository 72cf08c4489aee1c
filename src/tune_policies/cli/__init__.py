"""The `tune-policies` command."""
