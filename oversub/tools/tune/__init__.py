"""`oversub tune`: replays a trace under other budgets and settings. See docs/tuning.md."""
