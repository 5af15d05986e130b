"""The files of a checkpoint, wherever they are."""

import codecs
import fnmatch
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils import SafetensorsFileMetadata  # type: ignore[attr-defined]

from narrows.checkpoint._atomic import pending_changes
from narrows.checkpoint._json import check_config_size, read_object

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
GPTQ_CONFIG = "quantize_config.json"
AWQ_CONFIG = "quant_config.json"
# The one subfolder that a tokenizer reads.
_TEMPLATES = "additional_chat_templates"
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`") from None


class HubOptions(NamedTuple):
    """The options of `hf_hub_download` that users of transformers know."""

    revision: str | None = None
    subfolder: str = ""
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False


class Files:
    """A local folder, or one revision of a repository on the Hub, whose files are downloaded when first asked for."""

    def __init__(self, path_or_hub_id: str | os.PathLike[str], hub: HubOptions | None = None) -> None:
        self.name = os.fspath(path_or_hub_id)
        self._hub = hub = hub or HubOptions()
        self._prefix = "".join(f"{part}/" for part in Path(hub.subfolder).parts)
        self._downloaded = {CONFIG}
        self._folder = Path(self.name).expanduser()
        self._revision: str | None = None
        self._unreachable = False
        if self._folder.is_file():
            raise ValueError(f"{self.name} is a file; give the folder that holds {CONFIG} and the weights")
        if not self.name or not self._folder.is_dir():
            # The Hub's cache names a snapshot's folder after its commit.
            self._folder = self._download_config().parent
            self._revision = self._folder.parts[-1 - self._prefix.count("/")]
        elif hub.revision not in (None, "main"):
            raise ValueError(f"{self.name} is a folder, so it has no revision {hub.revision!r}")
        elif not (folder := self._folder / self._prefix).is_dir():
            raise ValueError(f"{self.name} has no subfolder {hub.subfolder!r}")
        else:
            self._folder = folder
        self._pending = pending_changes(self._folder, CONFIG)

    def pinned_options(self) -> HubOptions:
        """Those that give these very files again. They hold no token, so a model may keep them."""
        token = None if isinstance(self._hub.token, str) else self._hub.token
        return self._hub._replace(revision=self._revision, token=token, force_download=False)

    def matching(self, *patterns: str) -> list[str]:
        """The files whose names match one of the glob patterns. Downloads nothing."""
        near = [file for file in self._names if file.rpartition("/")[0] in ("", _TEMPLATES)]
        return sorted({file for pattern in patterns for file in fnmatch.filter(near, pattern)})

    def is_remote(self, file: str) -> bool:
        is_cached = file in self._downloaded if self._hub.force_download else (self._folder / file).is_file()
        return self._revision is not None and not is_cached and file in self._names

    def local_stat(self, file: str) -> os.stat_result | None:
        """None for a file that is missing, or that comes from the Hub, where a revision never changes."""
        path = self.find(file) if self._revision is None else None
        return None if path is None else path.stat()

    def remote_header(self, file: str) -> SafetensorsFileMetadata:
        """The header of a safetensors file on the Hub, without the rest of it."""
        try:
            api = HfApi(token=self._hub.token)
            return api.parse_safetensors_file_metadata(self.name, self._prefix + file, revision=self._revision)
        except Exception as error:  # The errors of the HTTP client come through as they are.
            raise ValueError(f"cannot read the header of {file} of {self.name}: {error}") from error

    def find(self, file: str) -> Path | None:
        """Where `file` is on this machine, or None if the checkpoint lacks it."""
        path = self._pending.get(file, self._folder / file)
        if self.is_remote(file):
            try:
                return self._download(file)
            except errors.EntryNotFoundError as error:
                self._unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        return path if path is not None and path.is_file() else None

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise ValueError(self.lacks(file))
        return path

    def lacks(self, file: str) -> str:
        """Words the failure of `find`."""
        if (self._folder / file).is_symlink():
            return f"{file} of {self.name} is a link to a file that does not exist"
        if self._unreachable:
            return f"{file} of {self.name} is not in the cache, and could not be downloaded from the Hugging Face Hub"
        return f"{self.name} has no {file}"

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.require(file)
        refuse_lfs_pointer(path)
        content = read_object(path)
        if file == GENERATION_CONFIG:
            check_config_size(str(path), content)
        return content

    def copy(self, files: Iterable[str], folder: Path) -> None:
        """Copies small files. JSON loses its byte-order mark, which the libraries that read it would refuse."""
        for file in files:
            refuse_lfs_pointer(path := self.require(file))
            content = path.read_bytes()
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content.removeprefix(codecs.BOM_UTF8) if file.endswith(".json") else content)

    @functools.cached_property
    def _names(self) -> set[str]:
        if self._revision is not None and not self._hub.local_files_only:
            try:
                api = HfApi(token=self._hub.token)
                model = api.model_info(self.name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                listed = (file.rfilename for file in model.siblings or ())
                return {file.removeprefix(self._prefix) for file in listed if file.startswith(self._prefix)}
            except Exception:  # Whatever keeps the Hub away, the cache may still hold the model.
                self._unreachable = True
        paths = [*self._folder.iterdir(), *self._folder.glob(f"{_TEMPLATES}/*")]
        names = {path.relative_to(self._folder).as_posix() for path in paths if not path.is_dir()}
        return {name for name in names | self._pending.keys() if self._pending.get(name, name) is not None}

    def _download(self, file: str) -> Path:
        options: dict[str, Any] = self._hub._asdict() | {
            "revision": self._revision or self._hub.revision,
            "subfolder": None,
        }
        path = hf_hub_download(self.name, self._prefix + file, **options)
        self._downloaded.add(file)
        return Path(path)

    def _download_config(self) -> Path:
        try:
            return self._download(CONFIG)
        except errors.HFValidationError:
            reason = "nor is it the name of a model on the Hugging Face Hub"
        except errors.RevisionNotFoundError:
            reason = f"and the model on the Hugging Face Hub has no revision {self._hub.revision!r}"
        except errors.GatedRepoError:
            reason = "and the Hugging Face Hub gives it only to users who accept its terms and run `hf auth login`"
        except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError):
            reason = f"and the Hugging Face Hub has no model of that name with a {CONFIG} that you may read"
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            reason = f"and it could not be downloaded from the Hugging Face Hub: {cause}"
        raise ValueError(f"the model {self.name!r} is not a folder, {reason}")
