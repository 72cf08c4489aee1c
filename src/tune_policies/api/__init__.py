"""Everything that users import from `tune_policies`: the plugins, `report` and the readers."""
