"""Reading and writing a model's files: ``model.pt``, and for a large model a store of its tasks.

A save with a store first writes the shared state to ``model.pt.pending``, then commits the store's
transaction, and then renames the pending file to ``model.pt``. The commit is when the save takes
effect: wherever a writer is killed, one of the two files has the same generation as the store.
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
from torch_lifelong.utils import store
from torch_lifelong.utils.files import Scratch, read_tensors, replacing, sole_writer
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
            if isinstance(contents := read_tensors(file), dict) and "learner" in contents:
                return
        raise InputError(
            f"{str(file)!r} is not a model, and saving would erase it. Name a folder, or a file "
            "that ends in .pt."
        )


def read(file: Path) -> SavedModel:
    """Read the shared state, and open the store that it names, if any."""
    if not file.is_file():
        raise InputError(f"There is no model at {str(file)!r}.")
    for _ in range(READ_ATTEMPTS):
        before = _version(file)  # read first, so that a save during the next lines is noticed
        contents = read_tensors(file)
        if (reference := _store_of(contents)) is None:
            return SavedModel(contents, None, before, file)
        name, generation = reference
        path = file.with_name(Path(name).name)
        try:
            snapshot = Snapshot(path)
            if snapshot.generation == generation:
                return SavedModel(contents, snapshot, before, file)
            version, contents = _version(_pending(file)), read_tensors(_pending(file))
            if _store_of(contents) == (name, snapshot.generation):
                return SavedModel(contents, snapshot, version, _pending(file))
        except (InputError, FileNotFoundError):
            if _version(file) == before:
                break
    if path.exists():
        Snapshot(path)  # raises a more specific error if the store is damaged
    raise InputError(
        f"{str(file)!r} keeps its tasks in {path.name!r}, which is missing or is from another "
        "save. Copy a model's whole folder, and not while it is being saved."
    )


def write(
    file: Path,
    task_maps: TaskMaps,
    contents: Callable[[], dict[str, Any]],
    expected: Version,
    is_stored: bool | None,
) -> Version:
    """Save a model, and return the version of the new file.

    Args:
        file: The path of its ``model.pt``.
        task_maps: Its state by task. If a store is written, they are attached to it afterwards.
        contents: Returns the contents of ``model.pt``, with whatever the task maps then hold.
        expected: The version that the model last read or wrote there. Another one is refused.
        is_stored: Whether to use a store. By default, a model does if it is large or has one.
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
        path = None
        if is_stored:
            in_place = is_beside and expected == _version(file) and _is_current(base)
            path = base.path if base and in_place else None
            del base  # so that the old snapshot can close
            path = _write_store(file, task_maps, contents, path)
        else:
            with replacing(file) as stream:
                torch.save(contents(), stream)
        for other in stores(file.resolve(), "*"):
            if not (path and other.name.startswith(path.name)):
                with suppress(OSError):  # as on Windows, while a reader has it open
                    other.unlink()
        return _version(file)


def spill(task_maps: TaskMaps) -> None:
    """Move the state by task to a temporary store, if it takes at least ``SPILLED_BYTES``."""
    if _nbytes(task_maps) < SPILLED_BYTES:
        return
    base = _snapshot(task_maps)
    if base and base.owner and _is_current(base):
        path, owner = base.path, base.owner
        del base  # so that the old snapshot can close
        _commit(task_maps, path, uuid4().hex, owner)
    else:
        folder = Scratch()
        _commit(task_maps, folder.path / "tasks.sqlite", uuid4().hex, folder)


def attach(task_maps: TaskMaps, snapshot: Snapshot) -> None:
    """Point each task map at its table in a store."""
    for table, task_map in task_maps.items():
        task_map.attach(snapshot if snapshot.sizes[table] else None, table)


def _write_store(
    file: Path, task_maps: TaskMaps, contents: Callable[[], dict[str, Any]], path: Path | None
) -> Path:
    generation = uuid4().hex
    path = path or file.with_name(f"{file.stem}-tasks-{generation[:12]}.sqlite")
    with _emptied(task_maps), replacing(_pending(file)) as stream:
        torch.save(contents() | {"store": (path.name, generation)}, stream)
    _commit(task_maps, path, generation)
    _pending(file).replace(file)
    return path


def _commit(task_maps: TaskMaps, path: Path, generation: str, owner: object = None) -> None:
    """Write the task maps' changes to the store at ``path``. A new one starts as a copy."""
    base, is_new = _snapshot(task_maps), not path.exists()
    changes = {table: task_map.changes(base, table) for table, task_map in task_maps.items()}
    try:
        store.write(path, changes, generation, base if is_new else None)
    except BaseException:
        if is_new:
            path.unlink(missing_ok=True)
        raise
    del base, changes
    attach(task_maps, snapshot := Snapshot(path, owner))
    snapshot.fold_log()


def _recover(file: Path) -> None:
    """Complete or discard the save of a writer that was killed."""
    if _pending(file).exists():
        with suppress(InputError):
            read(file).file.replace(file)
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


def _is_current(snapshot: Snapshot | None) -> bool:
    """Tell whether nobody has written to the store since the snapshot was taken."""
    return snapshot is not None and Snapshot(snapshot.path).generation == snapshot.generation


def _store_of(contents: Any) -> Any:
    """Return the file name and generation of the store that a model file refers to, if any."""
    return contents.get("store") if isinstance(contents, dict) else None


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
