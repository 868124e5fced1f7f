"""Regressions that are given by a log density, with parameters of their own beside β."""
