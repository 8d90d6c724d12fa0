"""Finding Parquet files on any pyarrow or fsspec filesystem, and the keys in their folders."""

import contextlib
import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs as fs

from ...compat import listed_path
from .remote import is_remote, side_by_side

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NULL_KEYS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
_WILDCARD = re.compile(r"[*?[]")
_HIDDEN = ("_", ".")
# A table of these formats keeps files whose rows have been overwritten or deleted.
_TABLE_FORMATS = {
    re.compile(r"(.*/|)_delta_log(/|$)"): ("Delta Lake", "deltalake"),
    re.compile(r"(.*/|)\.hoodie(/|$)"): ("Hudi", "hudi"),
    re.compile(r"(.*/|)metadata/[^/]*\.metadata\.json"): ("Iceberg", "pyiceberg"),
}


class File(NamedTuple):
    filesystem: Any
    path: str
    keys: dict[str, str | None]  # what its folders say, as in year=2024/


def find_files(paths: Paths, filesystem: Any) -> list[File]:
    entries = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not entries:
        raise ValueError("Expected at least one Parquet file, got an empty list.")
    if filesystem is not None and not isinstance(filesystem, fs.FileSystem):
        entries = [listed_path(filesystem, os.fspath(entry)) for entry in entries]
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    located = [_locate(os.fspath(entry), filesystem) for entry in entries]
    found = list(side_by_side(lambda place: _find(*place), located, is_remote(located[0][0])))
    levels = zip(*(folder.split("/") for _, folder, _ in found), strict=False)
    root = [names[0] for names in itertools.takewhile(lambda names: len({*names}) == 1, levels)]
    depth = len(root)
    # One partition, or one file of it, still has the keys of the folders just above it.
    while depth and "=" in root[depth - 1]:
        depth -= 1
    return [
        File(home, path, dict(_key(name) for name in path.split("/")[depth:-1] if "=" in name))
        for home, _, files in found
        for path in files
    ]


def key_types(files: Sequence[File]) -> dict[str, pa.DataType]:
    """int64 for a key whose folders are all written as ints are, and else text, as for "007".

    Folders beside the chosen ones count too, so that any part of a dataset has the same types.
    """
    types = {}
    for name in dict.fromkeys(name for file in files for name in file.keys):
        values = (value for key, value in _keys_near(files, name) if key == name)
        are_ints = all(value is None or _INTEGER.fullmatch(value) for value in values)
        types[name] = pa.int64() if are_ints else pa.string()
    return types


def _keys_near(files: Sequence[File], name: str) -> Iterator[tuple[str, str | None]]:
    parents = {}
    for file in files:
        yield from file.keys.items()
        folders = file.path.split("/")[:-1]
        for depth, folder in enumerate(folders):
            if name in file.keys and "=" in folder and _key(folder)[0] == name:
                parents["/".join(folders[:depth])] = file.filesystem
    for parent, filesystem in parents.items():
        # A server may let files be read, and not their folders be listed.
        with contextlib.suppress(PermissionError, FileNotFoundError, NotImplementedError):
            for info in filesystem.get_file_info(fs.FileSelector(parent)):
                if not info.is_file and "=" in info.base_name:
                    yield _key(info.base_name)


def _key(folder: str) -> tuple[str, str | None]:
    name, value = map(unquote, folder.split("=", 1))
    return name, None if value in _NULL_KEYS else value


def _locate(path: str, filesystem: Any) -> tuple[Any, str]:
    if filesystem is not None:
        return filesystem, path
    if "://" in path:
        return fs.FileSystem.from_uri(path)  # type: ignore[no-any-return]
    return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def _find(filesystem: Any, path: str) -> tuple[Any, str, list[str]]:
    """The filesystem, the folder that the search starts from, and the files that it finds."""
    kind = filesystem.get_file_info(path).type
    if kind == fs.FileType.File:
        return filesystem, path.rpartition("/")[0], [path]
    folder, parts = path.rstrip("/"), ["**"]
    if kind != fs.FileType.Directory:
        parts = folder.split("/")
        fixed = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        folder, parts = "/".join(parts[:fixed]), parts[fixed:]
    base, seen = folder or "/" * path.startswith("/"), list[str]()
    found = sorted(set(_glob(filesystem, base, parts, seen))) if parts else []
    if not found:
        raise FileNotFoundError(f"No Parquet file is at {path}.")
    _refuse_table_formats([*seen, *_beside(filesystem, folder)], found)
    return filesystem, folder if kind == fs.FileType.Directory else base, found


def _glob(filesystem: Any, folder: str, parts: list[str], seen: list[str]) -> Iterator[str]:
    """The files that match below `folder`, or lie in a folder that does. It notes all it sees."""
    is_deep = len(parts) > 1 or "**" in parts
    depth = len(_names(folder))
    for info in filesystem.get_file_info(fs.FileSelector(folder, True, recursive=is_deep)):
        seen.append(info.path)
        names = _names(info.path)[depth:]
        if info.is_file and _matches(names, [*parts, "**"]):
            yield info.path
        elif not is_deep and info.type == fs.FileType.Directory and _matches(names, parts):
            yield from _glob(filesystem, info.path, ["**"], seen)


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _beside(filesystem: Any, folder: str) -> Iterator[str]:
    """What lies where a table's log would, if `folder` is a part of such a table."""
    root = re.sub(r"(/[^/]*=[^/]*)+$", "", folder)
    parent, slash, name = root.rpartition("/")
    for place in [root] * (root != folder) + [f"{parent}{slash}metadata"] * (name == "data"):
        with contextlib.suppress(OSError, NotImplementedError):
            yield from (info.path for info in filesystem.get_file_info(fs.FileSelector(place)))


def _refuse_table_formats(seen: list[str], found: list[str]) -> None:
    for log, (name, library) in _TABLE_FORMATS.items():
        for root in {match[1] for path in seen if (match := log.match(path))}:
            if any(path.startswith(root) and not log.match(path) for path in found):
                raise ValueError(
                    f"{root or '.'} is a table of {name}, so its files may hold rows that were "
                    f"overwritten or deleted. Read it with the library {library}, or have that "
                    "list the live files, and pass the list."
                )


def _matches(names: list[str], parts: list[str]) -> bool:
    if not names or not parts:
        return not names and not any(part != "**" for part in parts)
    # Writers keep unfinished work and notes under such names, so a wildcard passes over them.
    hidden = names[0].startswith(_HIDDEN) and _WILDCARD.match(parts[0])
    if parts[0] == "**":
        return _matches(names, parts[1:]) or (not hidden and _matches(names[1:], parts))
    return not hidden and fnmatch.fnmatchcase(names[0], parts[0]) and _matches(names[1:], parts[1:])
