"""Memory: a process's peak, which needs Linux, and what a compiled program would take on a card."""
