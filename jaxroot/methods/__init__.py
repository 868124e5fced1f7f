"""Which point to evaluate next. One file a method."""
