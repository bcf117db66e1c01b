"""The master: it commands the nodes, monitors takes and collects them into the study."""
