"""Linear algebra and control flow that know nothing of data or methods."""
