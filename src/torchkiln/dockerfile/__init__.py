"""Reads a user's Dockerfile, its .dockerignore and its build secrets."""
