"""Answers beside certified values and other packages, where that is too slow for the tests."""
