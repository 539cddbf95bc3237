"""A folder of images as a table, with the tasks, classes and split that its subfolders name."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from torch_lifelong.core.images import is_image_file
from torch_lifelong.data.table import Source, source_of, with_source
from torch_lifelong.errors import InputError, listing, require_choice
from torch_lifelong.notices import warn

# What operating systems leave in folders, besides names that start with a dot.
LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
# The words that name each part of a split.
PARTS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "validate", "dev"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "heldout"),
}
_PART_OF = {word: part for part, words in PARTS.items() for word in words}
_FILLER = re.compile(r"(data|set|split|images?|imgs?)+$")  # As in trainset or test_images.


@dataclass(frozen=True)
class _SplitSource(Source):
    """The source of a folder's training images, which knows the folder's other parts."""

    held_out: dict[str, pd.DataFrame] = field(default_factory=dict, compare=False, repr=False)


def read_folder(path: str | Path, *, labelled: bool = True, part: str = "train") -> pd.DataFrame:
    """List ``task/class/image`` files as the columns ``task``, ``y`` and ``x``.

    Folders such as ``train`` and ``test``, at the top or within each task, are a split. The table
    then has only one part of it. A run that is given the training part is scored on the others.

    Args:
        path: The top folder. With ``class/image`` below it, there is no ``task`` column.
        labelled: If false, the first level is the task, deeper levels are ignored, and the images
            of all parts are listed.
        part: ``"train"``, ``"validation"`` or ``"test"``.
    """
    require_choice("part", part, list(PARTS))
    root = Path(str(path)).expanduser()
    parts = _by_part(root, _images(root), is_strict=labelled)
    if not labelled:
        levels = dict(sorted(pair for each in parts.values() for pair in each.items()))
        return _table(root, {"task": ["".join(names[:1]) for names in levels.values()]}, levels)
    if part not in parts:
        raise InputError(f"{str(root)!r} has no {part} folder with images in folders of classes.")
    tables = _labelled_tables(root, parts)
    if part != "train" or len(tables) == 1:
        return tables[part]
    train = tables.pop("train")
    return with_source(train, _SplitSource(**vars(source_of(train)), held_out=tables))


def held_out_parts(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the test and validation images that go with a folder's training images, by part."""
    source = source_of(table)
    return source.held_out if isinstance(source, _SplitSource) else {}


def without_parts(source: Source) -> Source:
    """Return a source that has no ``held_out_parts``."""
    return replace(source, held_out={}) if isinstance(source, _SplitSource) else source


# For each image, the names of the folders above it, other than that of its part of a split.
_Levels = dict[Path, tuple[str, ...]]


def _images(root: Path) -> list[Path]:
    if not root.is_dir():
        raise InputError(f"There is no folder {str(root)!r}.")
    is_image = {file.relative_to(root): is_image_file(file) for file in _files(root, ())}
    if not any(is_image.values()):
        raise InputError(f"{str(root)!r} holds no file in an image format that Pillow reads.")
    if others := [str(file) for file in is_image if not is_image[file]]:
        warn(
            "not_images",
            f"Files that are not images are left out ({len(others)}): {listing(others, 4)}.",
        )
    return [file for file in is_image if is_image[file]]


def _files(folder: Path, above: tuple[Path, ...]) -> list[Path]:
    """List files recursively in order of name. Links are followed, unless they form a loop."""
    if folder.resolve() in above:
        return []
    files = []
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith(".") and entry.name.lower() not in LITTER:
            files += _files(entry, (*above, folder.resolve())) if entry.is_dir() else [entry]
    return files


def _by_part(root: Path, images: list[Path], *, is_strict: bool) -> dict[str, _Levels]:
    """Divide the images between the parts of a split. With no split, all are for training."""
    level, part_of = _split_level(root, {file.parts[:-1] for file in images}, is_strict)
    if not part_of:
        return {"train": {file: file.parts[:-1] for file in images}}
    parts: dict[str, _Levels] = {}
    # An archive often unpacks to test/test. A class that is named so has others beside it.
    single = {file.parts[level] for file in images if file.parts[level + 1] != file.parts[level]}
    for file in images:
        name = file.parts[level]
        below = file.parts[level + (1 if name in single else 2) : -1]
        parts.setdefault(part_of[name], {})[file] = (*file.parts[:level], *below)
    depth = min(map(len, parts["train"].values()))
    for part in sorted(parts.keys() - {"train"}) if is_strict else ():
        if max(map(len, parts[part].values())) < depth:
            message = f"The {part} images are in no folders of classes, so they cannot be scored."
            warn("unlabelled_images", message, count=len(parts.pop(part)))
    return parts


def _split_level(
    root: Path, folders: set[tuple[str, ...]], is_strict: bool
) -> tuple[int, dict[str, str]]:
    """Find the level whose folders are a split, and the part that each of their names means."""
    depth = max(map(len, folders))
    for level in range(depth):
        names = sorted({"".join(folder[level : level + 1]) for folder in folders})
        meanings = {name: meaning for name in names if (meaning := _meaning(name))}
        # The rest of the name must agree, as in seg_train and seg_test, but not train_station.
        stems = {stem for part, stem in meanings.values() if part == "train"}
        part_of = {name: part for name, (part, stem) in meanings.items() if stem in stems}
        others = [name for name in names if name not in part_of]
        is_split = len(set(part_of.values())) > 1
        if not others and len(stems) == 1 and (is_split or depth > 2):
            return level, part_of
        if is_split and is_strict and level < depth - 1:  # At the last level they are classes.
            odd = listing(name or "loose images" for name in others or names)
            raise InputError(
                f"The folders {listing(part_of)} below {str(root)!r} look like a split, but at "
                f"their level it is not clear what {odd} would be. Move or rename those, or name "
                "the two parts in data.path and data.test_path."
            )
    return 0, {}


def _meaning(name: str) -> tuple[str, str] | None:
    """Return the part of a split that a folder's name means, and the rest of that name."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [_FILLER.sub("", word) for word in words]
    parts = [_PART_OF[word] for word in words if word in _PART_OF]
    stem = "".join(word for word in words if word not in _PART_OF)
    return (parts[0], stem) if len(parts) == 1 else None


def _labelled_tables(root: Path, parts: dict[str, _Levels]) -> dict[str, pd.DataFrame]:
    depth = Counter(map(len, parts["train"].values())).most_common(1)[0][0]
    tables = {}
    for part, levels in parts.items():
        strays = [file for file in levels if len(levels[file]) != depth or depth not in (1, 2)]
        if strays:
            raise InputError(
                f"{str(root / strays[0])!r} is out of place: apart from any train and test "
                f"folders, every image must be at task/class/image below {str(root)!r}, or every "
                "one at class/image."
            )
        columns = {"task": [names[0] for names in levels.values()]} if depth == 2 else {}
        columns["y"] = [names[-1] for names in levels.values()]
        tables[part] = _table(root, columns, levels)
    return tables


def _table(root: Path, columns: dict[str, list[str]], levels: _Levels) -> pd.DataFrame:
    table = pd.DataFrame(columns | {"x": [file.as_posix() for file in levels]})
    return with_source(table, input="x", folder=str(root), own_labels=True)
