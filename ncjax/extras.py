"""Optional dependencies, imported by the calls that need them."""

import importlib
from typing import Any


def extra(module: str, name: str = "plot") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which comes with ncjax's {name} extra: "
            f'install ncjax again with it, as in pip install ".[{name}]" in a clone.'
        ) from error
