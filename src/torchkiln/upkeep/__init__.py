"""Manages published images: history, rollback, package searches and garbage collection."""
