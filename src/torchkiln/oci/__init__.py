"""Defines references, manifests and images, and stores and copies them on this machine and in registries."""
