"""Reads the files in which a project lists its dependencies, and merges them with a row's own keys."""
