"""A checkpoint's folder, in both frameworks.

Each save goes into a new subfolder. `fpmix.json` names the current one, and is replaced last, so a save
that is cut off leaves the previous one whole.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fpmix_core import files

FORMAT = 1
_INDEX, _PREFIX = "fpmix.json", "fpmix-save-"

Location = str | os.PathLike[str]
Description = tuple[Sequence[int], str]  # an array's shape, and its dtype's name


@contextlib.contextmanager
def saving(
    path: Location, framework: str, parts: Collection[str], is_first: bool, barrier: Callable[[], None]
) -> Iterator[Path]:
    """Gives every process the same empty folder, and makes it the checkpoint once all are done."""
    root = _as_folder(path, parts)
    number = _index(root, framework)["save"] + 1 if (root / _INDEX).exists() else 1
    folder = root / f"{_PREFIX}{number}"
    if is_first:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    barrier()
    yield folder
    barrier()
    if is_first:
        for written in (*folder.rglob("*"), folder):
            files.flush(written)
        with files.replacing(root / _INDEX) as temporary:
            index = {"format": FORMAT, "framework": framework, "save": number, "parts": list(parts)}
            temporary.write_text(json.dumps(index))
        for old in set(root.glob(f"{_PREFIX}*")) - {folder}:
            shutil.rmtree(old, ignore_errors=True)
    barrier()


def current(path: Location, framework: str, parts: Collection[str]) -> Path:
    """The folder of the last whole save, once it is known to hold these parts."""
    root = _as_folder(path, parts)
    if not (root / _INDEX).exists():
        raise FileNotFoundError(f"{root} holds no finished checkpoint. Pass the folder that was given to save.")
    index = _index(root, framework)
    if missing := [name for name in parts if name not in index["parts"]]:
        raise ValueError(f"the checkpoint has no part {missing[0]!r}. Choose from: {', '.join(index['parts'])}.")
    return root / f"{_PREFIX}{index['save']}"


def check_arrays(part: str, saved: Mapping[str, Description], given: Mapping[str, Description]) -> None:
    """Each describes arrays by their names. Loading may widen a float, but never round."""
    for name in sorted({*saved, *given}):
        theirs, ours = _normalised(saved.get(name)), _normalised(given.get(name))
        widens = theirs is not None and theirs[1] in ("bfloat16", "float16") and ours == (theirs[0], "float32")
        if theirs != ours and not widens:
            raise ValueError(
                f"in {part}, {name} is {theirs or 'absent'} in the checkpoint, but {ours or 'absent'} here. "
                "Build the same model and optimizer, at the same opt_level, before loading."
            )


def _normalised(description: Description | None) -> Description | None:
    """A shape comes as a list from JSON, and as a `Size` from torch."""
    if description is None:
        return None
    shape, dtype = description
    return tuple(shape), dtype


def _as_folder(path: Location, parts: Collection[str]) -> Path:
    if not parts:
        raise TypeError("name at least one part, such as model=model or params=params.")
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL. Pass a folder on a file system that all processes share.")
    return Path(path).resolve()


def _index(root: Path, framework: str) -> dict[str, Any]:
    index = json.loads((root / _INDEX).read_text())
    if index["format"] > FORMAT:
        raise ValueError(f"{root} was saved in format {index['format']}, after {FORMAT}. Upgrade fpmix.")
    if index["framework"] != framework:
        raise ValueError(f"{root} holds a {index['framework']} checkpoint, not a {framework} one. Use another folder.")
    return index
