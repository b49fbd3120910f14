"""What a setup.py says, as far as that can be read without running it: most need torch, or nvcc, to run."""

import ast
import warnings
from contextlib import suppress

_CONSTANTS = (str, list, tuple, dict)


class SetupPy:
    """Reads the constants in a setup.py without running it, because most need torch or nvcc to run."""

    def __init__(self, text: str) -> None:
        self._module = ast.Module([], [])
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those about invalid escapes in strings
            self._module = ast.parse(text)
        calls = (node for node in ast.walk(self._module) if isinstance(node, ast.Call))
        self._calls = [call for call in calls if _name_of(call.func) == "setup"]

    def uses(self, name: str) -> bool:
        """Return whether the code uses this name. Only importing it does not count."""
        return any(_name_of(node) == name for node in ast.walk(self._module))

    @property
    def imports_torch(self) -> bool:
        """Return whether torch is imported at the top level, so that setup.py cannot run at all without it."""
        names = [alias.name for node in self._module.body if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in self._module.body if isinstance(node, ast.ImportFrom)]
        return any(name.partition(".")[0] == "torch" for name in names)

    def argument(self, name: str, absent: object = None) -> object:
        """Return the constant that every setup() call passes for this argument, `absent` if none does, or else None."""
        found = [self._argument(call, name, absent) for call in self._calls]
        return found[0] if found and all(each == found[0] for each in found) else None

    def _argument(self, call: ast.Call, name: str, absent: object) -> object:
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        if name not in given:
            return None if None in given else absent  # the key of a **dict is None
        node = given[name]
        return self._variable(node.id) if isinstance(node, ast.Name) else _constant(node)

    def _variable(self, name: str) -> object:
        """Return the constant of a variable that is assigned once, at the top level, or else None.

        A list or a dict counts only if nothing but setup() uses it, because other code could change it.
        """
        uses = [node for node in ast.walk(self._module) if isinstance(node, ast.Name) and node.id == name]
        if sum(not isinstance(use.ctx, ast.Load) for use in uses) != 1:
            return None
        for node in self._module.body:
            if isinstance(node, ast.Assign) and any(target in uses for target in node.targets):
                value = _constant(node.value)
                return value if isinstance(value, str) or len(uses) == 1 + len(self._calls) else None
        return None


def _name_of(node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else ""


def _constant(node: ast.expr) -> object:
    with suppress(ValueError, TypeError, RecursionError):
        value = ast.literal_eval(node)
        return value if isinstance(value, _CONSTANTS) else None
    return None
