"""Implements the tasks, with a module for each. `cli/tasks.py` imports one only when its task runs."""
