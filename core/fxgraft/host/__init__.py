"""Discovers, configures, orders and asks plugins, and contains their failures. It is private."""
