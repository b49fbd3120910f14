"""Resolves a row's requirements to exact packages, and reads and writes its lock file."""
