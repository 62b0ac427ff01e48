"""Files that a server imports by their own names, in an environment that has no streamrl."""
