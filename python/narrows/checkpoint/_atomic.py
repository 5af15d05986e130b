"""Changes several files of a folder as one, so that a save which stops at any point leaves the old set or the new.

No system call renames several files, and the folder itself cannot be swapped if it is a mount point or someone's
current directory. So a save works in a hidden subfolder, which has

    lock         locked with flock while the save runs
    unfinished/  the new files, while they are written
    new/         the same, once they are whole and on the disk
    old/         hard links to the files that they replace or make stale
    stale/       an empty file for each name that is to be removed
    current      a symbolic link to old/ or new/

Each affected name in the folder becomes a symbolic link through `current`, which changes nothing for a reader. One
rename then points `current` at new/: that is the commit. Last, each link is replaced with the file behind it.

Where the file system has no links, the commit is the removal of the key file, without which no program loads the
folder. The other files then move in, and the key file last. `pending_changes` shows the new set in the meantime.
"""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_WORK = ".narrows-save"
_PARTS = ("unfinished", "new", "old", "stale")
# How file systems say that they lack an operation.
_UNSUPPORTED = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EXDEV, errno.EMLINK, errno.ENOLCK)


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise ValueError(f"{path} already exists, and narrows never overwrites it")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives a folder to fill, which becomes `path` in one step if all goes well."""
    for unfinished in list(path.parent.glob(f"{_WORK}-*/unfinished")):
        # A killed save left it, unless it is locked or another user's.
        with contextlib.suppress(ValueError, OSError), _locked(unfinished.parent, path):
            _clear(unfinished.parent)
    work = path.parent / f"{_WORK}-{path.name[:48]}"
    with _locked(work, path):
        try:
            (work / "unfinished").mkdir()
            yield work / "unfinished"
            _sync_tree(work / "unfinished")
            refuse_existing(path)
            (work / "unfinished").rename(path)
            _sync(path.parent)
        finally:
            _clear(work)


@contextlib.contextmanager
def replace_files(path: Path, key_file: str, find_stale: Callable[[], Iterable[str]]) -> Iterator[Path]:
    """Gives a folder to fill, whose files go into `path` if all goes well. They must include `key_file`.

    The files directly in `path` that `find_stale` names are removed in the same step, and all others stay.
    """
    work = path / _WORK
    with _locked(work, path):
        _finish(path, key_file)  # An earlier save may have been killed.
        try:
            (work / "unfinished").mkdir()
            yield work / "unfinished"
            _commit(path, key_file, find_stale())
            _finish(path, key_file)
        except BaseException:
            _finish(path, key_file)
            raise


def pending_changes(path: Path, key_file: str) -> dict[str, Path | None]:
    """The files of `path` that a killed save has left elsewhere, or with None, those that it has yet to remove."""
    work = path / _WORK
    if _is_committed_without_links(path, key_file):
        moved: dict[str, Path | None] = {name: work / "new" / name for name in _files_in(work / "new")}
        return dict.fromkeys(_files_in(work / "stale")) | moved
    return dict.fromkeys(name for name in _linked_names(path) if not (path / name).exists())


@contextlib.contextmanager
def _locked(work: Path, target: Path) -> Iterator[None]:
    """Makes `work`, and keeps other saves out of it. The kernel drops the lock of a process that is killed."""
    busy = ValueError(f"another save into {target} is running")
    # These may have come with a downloaded folder, and must not lead a save to other people's files.
    for part in (work, *(work / name for name in ("lock", *_PARTS))):
        if part.is_symlink():
            raise ValueError(f"{part} is a link that narrows did not make; remove it")
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = (work / "lock").open("ab")
    except FileNotFoundError:
        raise busy from None
    with lock:
        try:
            with _if_supported():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file after we opened it.
            if not os.path.samestat(os.fstat(lock.fileno()), (work / "lock").stat()):
                raise busy
        except (BlockingIOError, FileNotFoundError):
            raise busy from None
        try:
            yield
        finally:
            (work / "lock").unlink()
            lock.close()  # NFS keeps a removed file in its folder while it is open.
            with contextlib.suppress(OSError):
                work.rmdir()


def _commit(path: Path, key_file: str, stale: Iterable[str]) -> None:
    work = path / _WORK
    names = _files_in(work / "unfinished")
    for name in names:
        if (path / name).is_dir():
            raise ValueError(f"{path / name} is a folder, and the checkpoint needs that name for a file")
        (path / name).parent.mkdir(parents=True, exist_ok=True)
    (work / "stale").mkdir(exist_ok=True)
    for name in set(stale).difference(names):
        (work / "stale" / name).touch()
    _sync_tree(work / "unfinished")
    _sync(work / "stale")
    (work / "unfinished").rename(work / "new")
    _sync(work)
    if (path / key_file).exists():
        with _if_supported():
            _switch_links(path)
            return
        _resolve_links(path)
    (path / key_file).unlink(missing_ok=True)
    _sync(path)


def _switch_links(path: Path) -> None:
    work = path / _WORK
    names = _files_in(work / "new") + _files_in(work / "stale")
    for name in names:
        # The Hub's cache holds relative links, which would dangle in another folder.
        if (path / name).is_symlink():
            _with_parent(work / "old" / name).symlink_to((path / name).resolve())
        elif (path / name).exists():
            os.link(path / name, _with_parent(work / "old" / name))
    _set_link(work / "current", "old", work)
    _sync(work / "old")
    _sync(work)
    for name in names:
        _set_link(path / name, _link_target(name), work)
    _sync(path)
    _set_link(work / "current", "new", work)
    _sync(work)


def _finish(path: Path, key_file: str) -> None:
    """Completes a save that was committed, or undoes one that was not. It may itself be stopped and run again."""
    work = path / _WORK
    _resolve_links(path)
    if _is_committed_without_links(path, key_file):
        for name in _files_in(work / "stale"):
            (path / name).unlink(missing_ok=True)
        for name in sorted(_files_in(work / "new"), key=lambda name: name == key_file):
            (work / "new" / name).replace(path / name)
    _sync(path)
    _clear(work)


def _resolve_links(path: Path) -> None:
    work = path / _WORK
    for name in _linked_names(path):
        file = work / ("new" if (work / "current").readlink().name == "new" else "old") / name
        if os.path.lexists(file):
            file.replace(path / name)
        else:
            (path / name).unlink()


def _is_committed_without_links(path: Path, key_file: str) -> bool:
    return not os.path.lexists(path / key_file) and (path / _WORK / "new" / key_file).is_file()


def _linked_names(path: Path) -> list[str]:
    """The names that go through `current`. Those that lead nowhere come first, since vLLM stops at them."""
    names = {name for part in ("new", "old", "stale") for name in _files_in(path / _WORK / part)}
    linked = (n for n in names if (path / n).is_symlink() and str((path / n).readlink()) == _link_target(n))
    return sorted(linked, key=lambda name: ((path / name).exists(), name))


def _link_target(name: str) -> str:
    return "../" * name.count("/") + f"{_WORK}/current/{name}"


def _set_link(link: Path, target: str, work: Path) -> None:
    """Makes or replaces `link` in one step."""
    (work / "link").symlink_to(target)
    (work / "link").replace(link)


def _clear(work: Path) -> None:
    """Removes all but the lock."""
    for name in ("link", "current"):
        (work / name).unlink(missing_ok=True)
    for name in _PARTS:
        # NFS cannot yet remove a file that a loaded model has open.
        shutil.rmtree(work / name, ignore_errors=True)


def _files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir())


def _with_parent(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _sync_tree(folder: Path) -> None:
    """A rename must not reach the disk before the data does. Some file systems also report a full disk only now."""
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with _if_supported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
