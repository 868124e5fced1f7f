"""The driver, the stopping rule, diagnosis and the implicit derivative."""
