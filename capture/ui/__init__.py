"""The operator's interfaces: the terminal console and the live preview in a browser."""
