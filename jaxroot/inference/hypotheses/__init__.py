"""Tests and intervals: what is asked about θ, and the laws that answer."""
