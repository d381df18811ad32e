"""Saves what a plugin failed on, as JSON, and replays it."""
