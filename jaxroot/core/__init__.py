"""Arrays, control flow, tracing and linear algebra, which know nothing of data or methods."""
