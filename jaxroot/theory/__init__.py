"""What an iteration will do, and what a fit can promise."""
