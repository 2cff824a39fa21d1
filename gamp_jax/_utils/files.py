"""The library's files are written whole or not at all, by one writer, and have a version."""

import functools
import glob
import hashlib
import os
import platform
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_ABANDONED_SECONDS = 3600
"""A temporary file that has not changed for this long has no live writer."""


@contextmanager
def written_atomically(path: str | os.PathLike[str], tag: str | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the block has ended without an error.

    The `tag`, of 8 hexadecimal digits, keeps its temporary name apart from those of other writers.
    """
    target = _resolved(path)
    temporary = _temporary(target, tag or secrets.token_hex(4))
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise
        message = f"Cannot write {path}: {error.strerror}. An earlier file was left as it is."
        raise type(error)(error.errno, message) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_cached(path: Path, origin: bytes, contents: bytes) -> None:
    """Store `contents` in a cache file, with a checksum that also covers their `origin`.

    The `origin` identifies what they were made from. A write that fails is ignored, since the
    contents can be made again.
    """
    with suppress(OSError), written_atomically(path) as file:
        file.write(_seal(path, origin, contents) + contents)


def read_cached(path: Path, origin: bytes) -> bytes | None:
    """Return what `write_cached` stored, unless it is missing, damaged or of another origin."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    seal, contents = stored[:32], stored[32:]
    return contents if seal == _seal(path, origin, contents) else None


def remove_leftovers(folder: Path, name: str | None = None) -> None:
    """Remove the temporary files that killed writers of `name`, or of any file, left long ago."""
    pattern = _temporary(Path("*" if name is None else glob.escape(name)), "[0-9a-f]" * 8)
    for leftover in folder.glob(pattern.name):
        with suppress(OSError):  # Another process may be at the same task.
            if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                leftover.unlink()


class ExclusiveFile:
    """An `ExclusiveFile` is a file that one writer replaces many times within a `with` block.

    The operating system holds the lock, so it ends with the process. Some network file systems have
    no locks, or locks that hold on one machine only. So each write also checks that the file is
    still the one that this writer knows.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __enter__(self) -> "ExclusiveFile":
        from filelock import FileLock, Timeout

        self._target, self._tag = _resolved(self.path), None
        self._lock_path = self._target.with_name(f".{self._target.name}.lock")
        # A soft lock is a file, which a killed process would leave in the next one's way.
        self._lock = FileLock(self._lock_path, blocking=False, fallback_to_soft=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise FileExistsError(
                f"{self.path} is in use by another sweep. Wait for it, or choose another file."
            ) from None
        except OSError:  # There are no locks here, or the folder is only to be read.
            pass
        try:
            if self._lock.is_locked:
                # Only the lock's holder on this machine uses this tag, so its file is a leftover.
                self._tag = f"{zlib.crc32(platform.node().encode()):08x}"
                _temporary(self._target, self._tag).unlink(missing_ok=True)
            remove_leftovers(self._target.parent, self._target.name)
            self._known = self._checksum()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock.is_locked:
            # Before the release, since filelock rejects a lock on a file that has lost its name.
            with suppress(OSError):
                self._lock_path.unlink()
            self._lock.release()

    def write(self, contents: bytes | memoryview) -> None:
        """Replace the file's contents. Raise `FileExistsError` if another process changed it."""
        with written_atomically(self.path, self._tag) as file:
            file.write(contents)
            if self._checksum() not in (None, self._known):
                raise FileExistsError(
                    f"{self.path} was changed by another process, and was left as it is. Run "
                    "again to go on from it, or choose another file."
                )
        self._known = zlib.crc32(contents)

    def _checksum(self) -> int | None:
        """Return the CRC-32 of the file as it is on disk, or None if there is no file."""
        try:
            return zlib.crc32(self._target.read_bytes())
        except FileNotFoundError:
            return None


@functools.cache
def source_digest(folder: Path = Path(__file__).parents[1]) -> str:
    """Return a digest of the Python source under `folder`, which by default is all the library.

    It goes into files that only the same code may trust.
    """
    paths = sorted(folder.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def check_version(path: str | os.PathLike[str], found: object, readable: int) -> None:
    """Raise a `ValueError` unless the format version `found` in a file is 1 to `readable`."""
    if found not in range(1, readable + 1):
        raise ValueError(
            f"{path} has format version {found}, and this gamp_jax reads {readable}. Upgrade it."
        )


def _seal(path: Path, origin: bytes, contents: bytes) -> bytes:
    """Return the 32-byte checksum that ties a cache file's contents to its name and origin."""
    return hashlib.sha256(os.fsencode(path.name) + origin + contents).digest()


def _resolved(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path of a file to be written, after checking that its folder exists."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {Path(path).parent}.")
    return target


def _temporary(target: Path, tag: str) -> Path:
    """Return the hidden path beside `target` where the writer with this `tag` prepares it."""
    return target.with_name(f".{target.name}.{tag}.tmp")
