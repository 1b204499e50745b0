"""Optional dependencies, imported by the calls that need them."""

import importlib
from typing import Any


def extra(module: str, name: str = "plot") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which comes with ncjax's {name} extra: "
            f'run pip install ".[{name}]" in the ncjax folder.'
        ) from error
