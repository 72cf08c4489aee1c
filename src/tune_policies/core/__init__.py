"""Every decision of a run, without Ray: plain events in, and commands out."""
