"""`calibrate people`: camera poses from a moving person, with no board."""
