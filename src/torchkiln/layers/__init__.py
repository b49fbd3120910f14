"""Turns wheels into image layers on this machine, without the engine."""
