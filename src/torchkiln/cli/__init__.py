"""Implements the nox sessions, the invoke tasks and the `torchkiln` command. Only this package prints."""
