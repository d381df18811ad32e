"""Cuts a captured graph into pieces, compiles each distinct one once, and calls them in order."""
