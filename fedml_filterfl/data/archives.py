"""A data set's official files: finding them, downloading the missing ones, and unpacking."""

import logging
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.base import MAX_BYTES
from fedml_filterfl.data.cache import Tensors, cache_folder, cached
from fedml_filterfl.data.downloads import may_download


@dataclass(frozen=True)
class Source:
    """Where a data set is published."""

    name: str
    address: str
    files: dict[str, str | None]
    """The names under ``address``, each with the MD5 that a download must have, if it is known."""
    unpacked: str = ""
    """What serves in place of the files."""

    def fetch(self, root: Path, *inside: str, partly: bool = False) -> list[Path]:
        """Return the files from ``root`` or a folder ``inside`` it, downloading any that it lacks.

        A download goes to the first of ``inside``, or to the cache if ``root`` is read-only.
        ``partly`` says that other files of the data set are there.
        """
        folders, found = self._folders(root, inside), self.find(root, *inside)
        return [
            path or self._download(name, root, folders[0], folders[-1], partly or any(found))
            for name, path in zip(self.files, found, strict=True)
        ]

    def find(self, root: Path, *inside: str) -> list[Path | None]:
        """Return each file that :meth:`fetch` need not download."""
        folders = self._folders(root, inside)
        return [
            next(filter(Path.is_file, (f / name for f in folders)), None) for name in self.files
        ]

    def _folders(self, root: Path, inside: Sequence[str]) -> list[Path]:
        return [*(root / name for name in inside), root, cache_folder() / self.name]

    def _download(self, name: str, root: Path, folder: Path, spare: Path, partly: bool) -> Path:
        import pooch

        if not may_download():
            raise InputError(f"{name} is not in {root}")
        existing = next(filter(Path.exists, (folder, *folder.parents)))
        target = folder if os.access(existing, os.W_OK) else spare
        new_folders = [path for path in (target, *target.parents) if not path.exists()]
        checksum = self.files[name] and f"md5:{self.files[name]}"
        logger = pooch.get_logger()
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            return Path(pooch.retrieve(self.address + name, checksum, name, target))
        except (OSError, ValueError) as error:
            with suppress(OSError):  # take back the folders made for it, if they are empty
                for made in new_folders:
                    made.rmdir()
            other = f", or {self.unpacked}" if self.unpacked else ""
            what = f"{name} of {self.name}" if partly else self.name
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise InputError(
                f"{what} is not in {root}, and downloading {name} failed ({cause}). Put in "
                f"that folder, or point data_cache_dir at: {', '.join(self.files)} "
                f"(from {self.address}){other}"
            ) from error
        finally:
            logger.setLevel(level)


def read_archives(
    archives: Sequence[Path], read: Callable[[Path], Tensors | None], variant: object = None
) -> Tensors:
    """Unpack ``archives`` into a temporary folder and return what ``read`` finds there, once.

    ``variant`` is any setting on which the result depends.
    """
    names = " + ".join(map(str, archives))

    def decode() -> Tensors:
        with tempfile.TemporaryDirectory(prefix="filterfl-") as folder:
            for archive in archives:
                _unpack(archive, folder)
            try:
                tensors = read(Path(folder))
            except InputError as error:
                raise InputError(str(error).replace(folder, names)) from error
        if not tensors:
            raise InputError(f"{names}: the data set's files are not inside")
        return tensors

    return cached(f"archives {variant} {names}", archives, decode)


def _unpack(archive: Path, folder: str) -> None:
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                _check_total(sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(folder)
        else:
            with tarfile.open(archive, "r:gz") as tar:
                total = 0
                for member in tar:
                    _check_total(total := total + member.size)
                    if member.isfile():
                        tar.extract(member, folder, set_attrs=False, filter="data")
                while tar.fileobj.read(1 << 20):  # gzip checks its checksum only at the very end
                    pass
    except (OSError, EOFError, ValueError, zlib.error, zipfile.error, tarfile.TarError) as error:
        raise InputError(f"cannot unpack {archive}, which may be damaged: {error}") from error


def _check_total(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES >> 30} GiB")
