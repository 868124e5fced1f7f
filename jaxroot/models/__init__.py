"""Ready-made equations."""
