"""Implements the tasks. `cli/tasks.py` imports each module only when its task runs."""
