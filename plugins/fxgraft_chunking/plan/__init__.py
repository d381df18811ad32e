"""Decides how a loss would be chunked, and at what cost. Start at ``planner``."""
