"""Reads and writes what torchkiln keeps in a registry beside the user's tags."""
