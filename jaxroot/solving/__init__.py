"""The two drivers, the test of a root, diagnosis and the implicit derivative."""
