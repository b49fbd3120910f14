"""Reads, locks and compiles the packages that a row builds from source."""
