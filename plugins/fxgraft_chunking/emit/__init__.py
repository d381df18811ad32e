"""Carries out a plan: writes its loops, and puts them in the graph."""
