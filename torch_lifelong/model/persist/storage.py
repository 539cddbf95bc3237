"""Reading and writing a model's files: ``model.pt``, and for a large model a store of its tasks.

A save with a store first writes the shared state to ``model.pt.pending``, then adds the changes
to the store, and then renames the pending file to ``model.pt``. Wherever a writer is killed, one of
the two files has the same generation as the store that it names.
"""

import glob
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

import torch

from torch_lifelong.core.state.task_map import TaskMap
from torch_lifelong.errors import InputError
from torch_lifelong.model.persist.untrusted import check_archive
from torch_lifelong.utils import store
from torch_lifelong.utils.files import read_tensors, replacing, sole_writer
from torch_lifelong.utils.permissions import Permissions
from torch_lifelong.utils.store import Snapshot

FILE_NAME = "model.pt"
STORED_TASKS = 5_000  # A model with more tasks than this is saved with a store.
STORED_BYTES = 2**28  # A model with more bytes of state by task than this is saved with a store.
SPILLED_BYTES = 2**26  # While streaming, state by task moves to disk once it has this many bytes.
READ_ATTEMPTS = 20  # A reader starts again if a save happens between its reads of the two files.
TaskMaps: TypeAlias = Mapping[str, TaskMap[Any]]  # by the name of the store's table
Version: TypeAlias = list[int] | None  # the checksums of a model file, or None if there is none


class SavedModel(NamedTuple):
    """A saved model's parts, all from the same save."""

    contents: Any
    snapshot: Snapshot | None
    version: Version
    file: Path


def model_file(path: str | Path) -> Path:
    """Return the model file for a path, which may be the file itself or its folder."""
    path = Path(path).expanduser()
    is_file = path.is_file() or (path.suffix == ".pt" and not path.is_dir())
    return path if is_file else path / FILE_NAME


def refuse_other_file(file: Path) -> None:
    """Refuse to save over a file that is not a model, and that is not named as one."""
    if file.suffix != ".pt" and file.is_file():
        with suppress(InputError):
            if (
                isinstance(contents := read_tensors(file, check_archive), dict)
                and "learner" in contents
            ):
                return
        raise InputError(
            f"{str(file)!r} is not a model, and saving would erase it. Name a folder, or a file "
            "that ends in .pt."
        )


def read(file: Path, *, trust: bool) -> SavedModel:
    """Read the shared state, and open the store that it names, if any."""
    check = None if trust else check_archive
    if not file.is_file():
        raise InputError(f"There is no model at {str(file)!r}.")
    for attempt in range(READ_ATTEMPTS):
        before = _version(file)  # read first, so that a save during the next lines is noticed
        contents = read_tensors(file, check)
        if (reference := _store_of(contents)) is None:
            return SavedModel(contents, None, before, file)
        name, generation = reference
        path = file.with_name(Path(name).name)
        try:
            snapshot = Snapshot(path)
            if snapshot.generation == generation:
                return SavedModel(contents, snapshot, before, file)
            version, contents = _version(_pending(file)), read_tensors(_pending(file), check)
            if _store_of(contents) == (name, snapshot.generation):
                return SavedModel(contents, snapshot, version, _pending(file))
        except (InputError, FileNotFoundError):
            # A writer may have deleted a file of the log that it folded, so look once more.
            if _version(file) == before and attempt:
                break
    with suppress(FileNotFoundError):
        Snapshot(path)  # raises a more specific error if the store is damaged
    raise InputError(
        f"{str(file)!r} keeps its tasks in {path.name!r} and the numbered files beside it. One "
        "is missing or is from another save. Copy a model's whole folder, and not while it is "
        "being saved."
    )


def write(
    file: Path,
    task_maps: TaskMaps,
    contents: Callable[[], dict[str, Any]],
    expected: Version,
    is_stored: bool | None,
    source: Path | None = None,
) -> Version:
    """Save a model, and return the version of the new file.

    Args:
        file: The path of its ``model.pt``.
        task_maps: Its state by task. If a store is written, they are attached to it afterwards.
        contents: Returns the contents of ``model.pt``, with whatever the task maps then hold.
        expected: The version that the model last read or wrote there. Another one is refused.
        is_stored: Whether to use a store. By default, a model does if it is large or has one.
        source: The file that the model came from. A first save to ``file`` is no more open than it.
    """
    base = _snapshot(task_maps)
    is_beside = base is not None and base.path in stores(file.resolve())
    if is_stored is None:
        is_large = len(task_maps["learner"]) > STORED_TASKS or _nbytes(task_maps) > STORED_BYTES
        is_stored = is_beside or (file.name == FILE_NAME and (is_large or base is not None))
    with sole_writer(file):
        _recover(file)
        if expected and _version(file) not in (None, expected):
            raise InputError(
                f"{str(file)!r} has changed since this model read it, and saving would erase that. "
                "Load it again and repeat the learning, or save elsewhere, or pass overwrite=True."
            )
        inherited = Permissions.of(source) if source else None
        permissions = Permissions.of(file) or (inherited.for_copy() if inherited else Permissions())
        path = None
        if is_stored:
            may_extend = is_beside and expected == _version(file)
            del base  # so that the old snapshot can close
            path = _write_store(file, task_maps, contents, permissions, may_extend=may_extend)
        else:
            with replacing(file, permissions) as stream:
                torch.save(contents(), stream)
        for other in stores(file.resolve(), "*"):
            if not (path and other.name.startswith(path.name)):
                with suppress(OSError):  # as on Windows, while a reader has it open
                    other.unlink()
        return _version(file)


def spill(task_maps: TaskMaps) -> None:
    """Move the state by task to a temporary store, if it takes at least ``SPILLED_BYTES``."""
    if _nbytes(task_maps) >= SPILLED_BYTES:
        base = _snapshot(task_maps) or Snapshot(None)
        attach(task_maps, base.with_changes(_changes(task_maps, base)))


def attach(task_maps: TaskMaps, snapshot: Snapshot) -> None:
    """Point each task map at its table in a store."""
    for table, task_map in task_maps.items():
        task_map.attach(snapshot if snapshot.sizes.get(table) else None, table)


def _write_store(
    file: Path,
    task_maps: TaskMaps,
    contents: Callable[[], dict[str, Any]],
    permissions: Permissions,
    *,
    may_extend: bool,
) -> Path:
    """Save with a store, and return its path. With ``may_extend``, that may be the present one."""
    generation, base = uuid4().hex, _snapshot(task_maps) or Snapshot(None)
    path = file.with_name(f"{file.stem}-tasks-{generation[:12]}.sqlite")
    if may_extend and not base.needs_rewriting(_changes(task_maps, base)) and base.is_current():
        path = base.path or path
    del base
    with _emptied(task_maps), replacing(_pending(file), permissions) as stream:
        torch.save(contents() | {"store": (path.name, generation)}, stream)
    if file.exists():  # The user may have made the store more private than ``model.pt``.
        permissions = Permissions.of(file, *stores(file)) or permissions
    _commit(task_maps, path, generation, permissions)
    _pending(file).replace(file)
    return path


def _commit(task_maps: TaskMaps, path: Path, generation: str, permissions: Permissions) -> None:
    """Write the task maps' changes to the store at ``path``, or all of them if that is new."""
    base, is_new = _snapshot(task_maps) or Snapshot(None), not path.exists()
    try:
        store.write(path, _changes(task_maps, base), generation, base, permissions)
    except BaseException:
        if is_new:
            path.unlink(missing_ok=True)
        raise
    del base
    attach(task_maps, snapshot := Snapshot(path))
    snapshot.fold_log()


def _changes(task_maps: TaskMaps, base: Snapshot) -> dict[str, store.Changes]:
    return {table: task_map.changes(base, table) for table, task_map in task_maps.items()}


def _recover(file: Path) -> None:
    """Complete or discard the save of a writer that was killed."""
    if _pending(file).exists():
        with suppress(InputError):
            read(file, trust=True).file.replace(file)
        _pending(file).unlink(missing_ok=True)
    for leftover in file.parent.glob(f".{glob.escape(_pending(file).name)}.*.partial"):
        leftover.unlink()


@contextmanager
def _emptied(task_maps: TaskMaps) -> Iterator[None]:
    """Empty the task maps for a block, so that ``model.pt`` is written without their contents."""
    originals = [(task_map, dict(vars(task_map))) for task_map in task_maps.values()]
    try:
        for task_map in task_maps.values():
            task_map.attach(None)
        yield
    finally:
        for task_map, attributes in originals:
            vars(task_map).update(attributes)


def _snapshot(task_maps: TaskMaps) -> Snapshot | None:
    """Return the store that backs the task maps, if any."""
    return next((task_map.snapshot for task_map in task_maps.values() if task_map.snapshot), None)


def _nbytes(task_maps: TaskMaps) -> int:
    return sum(task_map.nbytes for task_map in task_maps.values())


def _store_of(contents: Any) -> tuple[str, str] | None:
    """Return the file name and generation of the store that a model file refers to, if any."""
    match contents:
        case {"store": (str(name), str(generation))}:
            return name, generation
    return None


def stores(file: Path, ending: str = "") -> list[Path]:
    """Return the stores beside a model's file. With ``ending="*"``, also return their logs."""
    return list(file.parent.glob(f"{glob.escape(file.stem)}-tasks-{'?' * 12}.sqlite{ending}"))


def _pending(file: Path) -> Path:
    return file.with_name(f"{file.name}.pending")


def _version(file: Path) -> Version:
    """Return the checksums of a model file's parts, if it can be read."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return [part.CRC for part in archive.infolist()]
    return None
