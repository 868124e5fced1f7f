"""Results as text, HTML, LaTeX and frames."""
