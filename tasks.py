import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "src"))

try:
    import torchkiln

    ns = torchkiln.task_collection()
except ModuleNotFoundError as error:
    print(f'This Python has no {error.name}. Run `eval "$(scripts/run --env)"`, or `pip install -e .`', file=sys.stderr)
    raise SystemExit(3) from None
