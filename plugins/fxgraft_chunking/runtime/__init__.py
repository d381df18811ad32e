"""What a compiled graph needs to run a loop. It knows nothing of graphs or plans."""
