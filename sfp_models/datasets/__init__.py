"""Training data: labelled frames, their on-disk cache, crops and augmented samples."""
