"""Contains the runner for a Docker engine."""
