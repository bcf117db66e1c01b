"""The command line, and the workflows that combine several packages."""
