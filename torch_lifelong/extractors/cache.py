"""The cache of features on disk. Each file is written atomically, and is never changed.

So a killed run loses only its last seconds, and runs can share a folder without locks, even on NFS.
"""

import hashlib
import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from torch_lifelong.utils.files import replacing


def default_folder() -> Path:
    """Return ``$TORCH_LIFELONG_CACHE``, or else a folder in the user's cache."""
    import pooch  # slow to import

    return Path(os.environ.get("TORCH_LIFELONG_CACHE") or pooch.os_cache("torch_lifelong/features"))


def read(folder: Path, keys: Collection[bytes]) -> dict[bytes, np.ndarray]:
    """Return the features of those ``keys`` that the folder holds."""
    features: dict[bytes, np.ndarray] = {}
    for file in sorted(folder.glob("*.npz")):
        try:
            with file.open("rb") as opened, np.load(opened, allow_pickle=False) as arrays:
                stored = map(bytes, arrays["keys"])
                rows = {key: row for row, key in enumerate(stored) if key in keys}
                if rows:
                    features |= zip(rows, arrays["features"][list(rows.values())], strict=True)
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            continue  # damaged, or removed meanwhile: its features are computed again
    return features


def write(folder: Path, features: Mapping[bytes, np.ndarray]) -> None:
    """Write features to a new file in the folder. All keys must have the same length."""
    joined = b"".join(features)
    keys = np.frombuffer(joined, np.uint8).reshape(len(features), -1)
    with replacing(folder / f"{hashlib.sha256(joined).hexdigest()[:32]}.npz") as file:
        np.savez(file, keys=keys, features=np.stack(list(features.values())))
