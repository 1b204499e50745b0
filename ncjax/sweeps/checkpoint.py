"""Saving a sweep as it goes, and going on from the file."""

import contextlib
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

import filelock
import jax
import numpy as np

from ncjax import storage
from ncjax.results.columns import Columns, row_of
from ncjax.results.run import Run
from ncjax.results.sweep import Sweep, part_numbers
from ncjax.scheduling.group import Group
from ncjax.sweeps import saved_rows
from ncjax.sweeps.grouping import JobGroup
from ncjax.tracing.cache_keys import digest
from ncjax.tracing.per_member import PerMember
from ncjax.tracing.static_parts import split_numbers
from ncjax.training.schedule import Schedule
from ncjax.trees import Tree, is_array, unwrap_keys, wrap_keys

_FIRST_SECONDS, _LONGEST_SECONDS = 2.0, 55.0
_REST = 40
"""Saves are this many times their own duration apart, unless that is longer than `_LONGEST_SECONDS`."""
_GO_ON = (
    "To train for longer, or after a library upgrade, go on from its members with "
    "resume=nc.load(path)['sweep'] and a new checkpoint."
)


@contextlib.contextmanager
def claimed(path: storage.PathLike) -> Iterator[Path]:
    """Lock this host's checkpoint against other jobs, and yield its path. The lock ends with the process."""
    # Hosts need not share a file system, so each keeps its own members.
    file = Path(path if jax.process_count() == 1 else f"{path}.host{jax.process_index()}").resolve()
    if not file.parent.is_dir():
        raise FileNotFoundError(f"Cannot keep the checkpoint {path}: make the folder {file.parent} first.")
    try:
        tempfile.NamedTemporaryFile(dir=file.parent, prefix=f".{file.name}.", suffix=".partial").close()
    except OSError as error:
        message = f"Cannot write the checkpoint {path} ({error.strerror}): choose another path."
        raise type(error)(message) from error
    lock = file.with_name(f".{file.name}.lock")
    try:
        held = filelock.FileLock(lock, timeout=0).acquire()
    except filelock.Timeout:
        raise ValueError(
            f"Another sweep is using the checkpoint {path}, and holds its lock file {lock}: wait for it to "
            "end, or choose another path. If no sweep is running, delete the lock file."
        ) from None
    except OSError as error:
        raise type(error)(
            f"Cannot open {lock}, the lock file of the checkpoint {path} ({error.strerror}): delete it if no "
            "sweep is running, or choose another path."
        ) from error
    with held:
        yield file


type Digests = dict[str, str]
"""A digest for each aspect of a job, under the name that a refusal gives it."""


class Call(NamedTuple):
    """What tells one call of `sweep` from another."""

    settings: Columns
    digests: Digests
    digests_of_rows: Callable[[Columns, np.ndarray], Digests] | None
    """From the settings and the places of some rows, to the digests that a call with only those would have.
    It is `None` for `halving`, whose checkpoint cannot grow, since other settings would have survived."""


class Checkpoint:
    """A file that holds the members so far, their rows of settings, and digests of their job.

    The members are a `Sweep` without its network, classes or other objects, which no file may hold. Under
    `halving` they are those of the latest rung, and the file keeps the `earlier` rungs' beside them.

    A call with more rows takes over the file, if its job for the file's rows alone has the file's digests.
    The old members are restored before anything is saved, so every save holds them all.
    """

    def __init__(
        self, path: Path, groups: Sequence[Group], members: Sequence[np.ndarray], call: Call, rung: int
    ) -> None:
        """Read any existing file, or raise if it is another job's. `members` has each group's numbers."""
        self._path, self._groups, self._members = path, groups, list(members)
        numbers, self._part = np.sort(np.concatenate(self._members)), part_numbers(self._members)
        # With these, `resume=` can refuse the rows in another order.
        plain = {
            name: column[numbers] for name, column in call.settings.items() if column.dtype.kind in "biufU"
        }
        self._settings = {"member": numbers} | plain
        self._header: dict[str, Tree] = {"job": call.digests, "rows": saved_rows.storable(call.settings)}
        rungs = self._read() if self._path.exists() else []
        self._past_rungs, self._is_past = rungs[:rung], rung < len(rungs) - 1
        self._saved: Sweep | None = rungs[rung]["sweep"] if rung < len(rungs) else None
        is_same_call = self._saved is None or rungs[rung]["job"] == call.digests
        self._places = None if is_same_call else self._places_in_larger_call(rungs[rung], call)
        self._due = time.monotonic() + _FIRST_SECONDS
        storage.remove_partial_saves(self._path)

    def _read(self) -> list[dict[str, Tree]]:
        """Return the file's entries for each rung."""
        saved = storage.load(self._path)
        if not isinstance(saved, dict) or not saved.keys() >= {"job", "sweep"}:
            raise ValueError(f"{self._path} is not a checkpoint of a sweep: choose another path.")
        return [*saved.pop("earlier", ()), saved]

    def _places_in_larger_call(self, saved: dict[str, Tree], call: Call) -> np.ndarray:
        """Return where each of the file's rows stands in this call, or raise if the job is not the same."""
        if "rows" not in saved:
            self._refuse("an older release of ncjax wrote it", _GO_ON)
        rows, now = saved["rows"], self._header["rows"]
        places, size = saved_rows.find(rows, call.settings), len(next(iter(call.settings.values())))
        if rows.keys() - {"seed"} != now.keys() - {"seed"}:
            self._refuse(f"its settings have the names {list(rows)}, not {list(now)}", "")
        if (lacking := np.flatnonzero(places < 0)).size:
            numbers = row_of({name: a for name, a in rows.items() if a.dtype.kind != "S"}, lacking[0])
            example = ", ".join(f"{name} = {value}" for name, value in numbers.items())
            self._refuse(
                f"its settings have {len(lacking):,} row(s) that this call lacks, such as its row "
                f"{lacking[0]}{f' ({example})' if example else ''}",
                "A checkpoint can only grow: keep all its rows, and select from the result.",
            )
        if call.digests_of_rows is not None and jax.process_count() == 1:
            then = call.digests_of_rows(saved_rows.as_given(rows, call.settings, places), places)
        elif np.array_equal(places, np.arange(size)):
            then = call.digests
        else:
            self._refuse(
                "its settings have fewer rows or another order",
                "A checkpoint cannot grow under halving or over several hosts; nc.concatenate joins results.",
            )
        if differing := [name for name, own in then.items() if saved["job"].get(name) != own]:
            self._refuse(f"it differs in {'; '.join(differing)}", _GO_ON)
        return places

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        raise ValueError(
            f"{self._path} is the checkpoint of another job: {cause}. Choose another path, or delete the "
            f"file. {remedy}".rstrip()
        )

    def restore(self) -> None:
        """Put the file's members, if any, in the place of the groups' own, and free their memory here."""
        saved, self._saved = self._saved, None
        if saved is None:
            return
        for number, (group, members) in enumerate(zip(self._groups, self._members)):
            if self._places is None:
                group.restore(saved.parts[number])
                continue
            _, in_group, in_file = np.intersect1d(members, self._places, True, return_indices=True)
            if in_file.size:
                group.restore(_overwritten(group.run(), in_group, saved[in_file].runs))

    def save_if_due(self) -> None:
        """Save if enough time has passed since the last save."""
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> bool:
        """Save, and return whether that succeeded. A failure only warns, so the work in memory goes on."""
        started = time.monotonic()
        try:
            if not self._is_past:
                self._write()
        except (OSError, MemoryError) as error:
            warnings.warn(f"The sweep could not save its checkpoint {self._path}: {error}", stacklevel=1)
            return False
        finally:
            now = time.monotonic()
            self._due = now + min(max(_REST * (now - started), _FIRST_SECONDS), _LONGEST_SECONDS)
        return True

    def _write(self) -> None:
        with contextlib.ExitStack() as held:
            for group in self._groups:
                held.enter_context(group.state.lock)
            parts = [group.run() for group in self._groups]
            shapes = [group.block_shape for group in self._groups]
            bare = Sweep(self._settings, None, None, parts, self._part, block_shapes=shapes)
            earlier = {"earlier": self._past_rungs} if self._past_rungs else {}
            storage.save(self._path, self._header | {"sweep": bare} | earlier)


def _overwritten(run: Run, members: np.ndarray, saved: Run) -> Run:
    """Return a run with these members replaced. It goes by leaves, since a file loses optax's types."""
    leaves, structure = jax.tree.flatten(unwrap_keys(run))
    arrays = filter(is_array, jax.tree.leaves(unwrap_keys(saved)))
    for number, leaf in enumerate(leaves):
        if is_array(leaf):
            leaves[number] = np.array(leaf)
            leaves[number][members] = next(arrays)
    return wrap_keys(jax.tree.unflatten(structure, leaves))


def job_digests(
    groups: Sequence[JobGroup], schedule: Schedule, resume: Sweep | None, start: Sweep | None
) -> Digests:
    """Return the digests by which a checkpoint recognises its job."""
    jobs, members = [group.job for group in groups], [group.members for group in groups]
    earlier_runs = [replace(old[own], net=None).runs for old in (resume, start) if old for own in members]
    code, numbers = split_numbers(
        unwrap_keys([(j.init, j.trainee, j.rule, j.criteria, j.record) for j in jobs])
    )
    varied, shared = ([a for a in numbers if isinstance(a, PerMember) == flag] for flag in (True, False))
    options = [(j.horizon, j.batch_size, j.shuffle, j.reduction) for j in jobs]
    aspects = {
        "key": (jobs[0].key, jax.config.jax_threefry_partitionable),  # type: ignore[attr-defined]
        "data": split_numbers(unwrap_keys([(j.train, j.validation) for j in jobs])),
        "settings": (
            members,
            [j.seed for j in jobs],
            varied,
            start is None,
            list(filter(is_array, jax.tree.leaves(earlier_runs))),
        ),
        "epochs or other options": (schedule, options, start is None, jax.process_count()),
        "network, rule, criteria or record": (code, shared),
    }
    return {name: digest(aspect) for name, aspect in aspects.items()}
