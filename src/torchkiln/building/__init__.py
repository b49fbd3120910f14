"""Builds an image on the engine from a row and its lock."""
