"""Writing an adapted classifier as a graph that runs without torch or skmeta."""
