"""Compiles `source_packages` into wheels, and keeps those on this machine."""
