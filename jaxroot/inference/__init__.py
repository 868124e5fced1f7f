"""Covariances, intervals and tables."""
