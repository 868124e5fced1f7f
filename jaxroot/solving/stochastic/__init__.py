"""Runs whose updates each see a few samples."""
