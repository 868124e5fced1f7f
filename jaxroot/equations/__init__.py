"""From H to sums over rows."""
