"""Self-contained HTML pages on the label quality of a study and of each take."""
