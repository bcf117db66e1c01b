"""Motion clips: built-in actions, file readers, and placement of a clip on the stage."""
