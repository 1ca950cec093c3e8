"""Optional parts, each behind an extra. `import leveret` loads none of them."""

from importlib.util import find_spec

from leveret.errors import UsageError


def require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(
            f"this needs {' and '.join(missing)}: install Leveret's {extra!r} extra, "
            f"with pip install '.[{extra}]' in its source folder"
        )
