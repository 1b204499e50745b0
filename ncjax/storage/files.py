"""This module writes the archive atomically, and checks all of it before reading any."""

import contextlib
import glob
import json
import os
import secrets
import shutil
import zipfile
from dataclasses import is_dataclass
from pathlib import Path
from typing import IO

import numpy as np

from ncjax.storage.nodes import Arrays, Reader, Writer
from ncjax.trees import Tree

VERSION = 3
type PathLike = str | os.PathLike[str]

_LONGEST_HEADER = 2**24
"""NumPy writes longer headers than it reads by default, for arrays with many fields."""


def save(path: PathLike, tree: Tree) -> None:
    """Write `tree` to exactly `path`. If the write fails, any earlier file there stays whole.

    >>> nc.save("rates.npz", {"eta": np.array([0.1, 0.3]), "note": "wine"})
    >>> nc.load("rates.npz")["note"]
    'wine'
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"The path comes first, as in nc.save(path, result), but this is a {type(path).__name__}."
        )
    writer = Writer()
    manifest = {"format": "ncjax", "version": VERSION, "tree": writer.encode(tree)}
    writer.arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: make the folder {path.parent} first.")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "wb") as file:
            with contextlib.suppress(FileNotFoundError):  # Before writing, so that a private file stays so.
                shutil.copymode(path, partial)
            np.savez(file, **writer.arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_saves(path: Path) -> None:
    """Delete what a process that was killed while saving to `path` left beside it."""
    path = path.resolve()
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
        partial.unlink(missing_ok=True)


def load(path: PathLike, like: Tree = None) -> Tree:
    """Read what `save` wrote. Arrays come back as NumPy's.

    Functions are not stored, and other libraries' named tuples come back as plain tuples. `like`, an object
    of the same form as the saved one, supplies both. A `Run` or a `Sweep` loads without it, and a function
    that it lacks raises when called.
    """
    damaged = ValueError(f"{path} is truncated, damaged or not a file that nc.save wrote.")
    with open(path, "rb") as file:
        try:
            arrays = _read_arrays(file)
            manifest = json.loads(arrays["manifest"].tobytes())
            is_newer = {"ncjax": manifest["version"]}[manifest["format"]] > VERSION
        except MemoryError:  # The checksums were right, so the arrays really are that large.
            raise
        except Exception as error:  # A damaged directory can send zipfile to any of its decompressors.
            raise damaged from error
    if is_newer:
        raise ValueError(
            f"{path} has the newer format version {manifest['version']}, not {VERSION}: upgrade ncjax."
        )
    try:
        loaded = Reader(arrays).decode(manifest["tree"], like)
    except (AttributeError, LookupError, TypeError) as error:
        raise damaged from error
    if like is not None and is_dataclass(loaded) and not isinstance(like, kind := type(loaded)):
        raise TypeError(
            f"{path} holds a {kind.__name__}, so `like` must be one, not a {type(like).__name__}."
        )
    return loaded


def _read_arrays(file: IO[bytes]) -> Arrays:
    with zipfile.ZipFile(file) as archive:
        # NumPy reads only as much as a header says, and so may never reach the checksum of a damaged one.
        if name := archive.testzip():
            raise zipfile.BadZipFile(f"{name} fails its checksum.")
        return {name.removesuffix(".npy"): _read_array(archive, name) for name in archive.namelist()}


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as entry:
        array = np.lib.format.read_array(entry, allow_pickle=False, max_header_size=_LONGEST_HEADER)
        if entry.read(1):
            raise zipfile.BadZipFile(f"{name} is longer than its header says.")
    return array
