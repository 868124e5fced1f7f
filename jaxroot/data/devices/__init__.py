"""Rows that are shared out over several devices or processes."""
