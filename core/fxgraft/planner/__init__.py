"""The memory planner: it searches the offers for a plan, carries it out, and judges the code."""
