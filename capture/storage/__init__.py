"""Stored data of the rig: recordings on a node, and take logs and statistics on the master."""
