"""Array aliases, file access, locks, progress bars and the base class of validated models."""
