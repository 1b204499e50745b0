"""One versioned `.npz` file for any nesting of arrays, containers and ncjax's own types, without pickle.

`docs/file-format.md` describes the format.
"""

from ncjax.storage.files import PathLike, load, remove_partial_saves, save
from ncjax.storage.nodes import Absent, stored

__all__ = ["Absent", "PathLike", "load", "remove_partial_saves", "save", "stored"]
