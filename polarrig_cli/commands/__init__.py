"""One module for each command. It parses the options, calls one function and prints the result."""
