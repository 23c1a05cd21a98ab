"""The folders that ship inside the package, but lie beside it in a checkout: kernels/ and jobs/."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def shipped_text(folder: str, name: str) -> str:
    root = _PACKAGE if (_PACKAGE / folder).is_dir() else _PACKAGE.parent
    return (root / folder / name).read_text(encoding="utf-8")
