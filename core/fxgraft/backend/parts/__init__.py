"""Runs a stretch whose rows are independent a part at a time, each part as a call of one piece."""
