"""How rows are visited and sums added up."""
