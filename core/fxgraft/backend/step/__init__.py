"""Holds a whole step to its budget at run time, however it is cut into graphs."""
