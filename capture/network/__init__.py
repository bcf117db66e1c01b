"""Communication between the master and its nodes: messages, keys and connections."""
