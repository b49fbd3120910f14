"""The names of the gate's checks, kept here so that `plan` can validate `waive` without importing the gate."""

CHECK_NAMES: frozenset[str] = frozenset()
UNWAIVABLE: frozenset[str] = frozenset()
