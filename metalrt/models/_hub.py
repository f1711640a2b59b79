"""Downloads a checkpoint from the Hugging Face hub, by the names that other tools take."""

import contextlib
import functools
import re
from collections.abc import Sequence
from pathlib import Path

from metalrt.models._extra import models_extra

NAME = re.compile(
    r"(?P<host>(https://)?(hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/[\w.-]+)/?"
    r"(@(?P<revision>[\w./-]+))?(:(?P<file>.+\.gguf|[\w.-]+))?"
)
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)-", re.IGNORECASE)
_USUAL_TYPES = ("Q4_K_M", "Q8_0")


def download(name: re.Match[str], tensors: bool, optional: Sequence[str] = ()) -> Path:
    """A folder in the hub's cache, with its safetensors if `tensors`, or a GGUF file there.

    Of the files in subfolders, only the `optional` ones that config.json names are fetched.
    """
    repository, file = _Repository(name["repository"], name["revision"]), name["file"]
    if file and not file.endswith(".gguf"):
        file = repository.gguf_of_type(file)
    # With the host, it is Ollama's way to ask for a repository's usual GGUF file.
    elif not file and name["host"] and repository.has_only_gguf():
        file = repository.gguf_of_type("latest")
    if file:
        paths = [repository.fetch(x) for x in (split_parts(file) if tensors else [file])]
        return paths[0]
    folder = repository.fetch(None, "*.json", "*.jinja", *(["*.safetensors"] if tensors else []))
    is_whole = any(folder.glob("*.safetensors" if tensors else "config.json"))
    if not is_whole and repository.has_only_gguf():
        raise repository.choose("it has only GGUF files")
    for file in optional if tensors else ():
        with contextlib.suppress(OSError):
            if f'"{file}"'.encode() in (folder / "config.json").read_bytes():
                repository.fetch(file)
    return folder


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision

    def fetch(self, file: str | None, *patterns: str) -> Path:
        """One file, or else the folder with the files at its top level that match the patterns."""
        with models_extra():
            import huggingface_hub as hub
            from huggingface_hub.errors import HfHubHTTPError
            from huggingface_hub.utils.tqdm import tqdm

        class SlowProgress(tqdm):
            """Stays unseen for a second, so that a cached checkpoint loads in silence."""

            def __init__(self, *arguments: object, **options: object) -> None:
                super().__init__(*arguments, **options | {"delay": 1})  # type: ignore[no-untyped-call]

            def display(self, *arguments: object, **options: object) -> bool:
                is_slow = self.format_dict["elapsed"] > 1
                return is_slow and bool(super().display(*arguments, **options))

        try:
            if file:
                return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
            folder = hub.snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=list(patterns),
                ignore_patterns=["*/*.json", "*/*.safetensors", "consolidated*"],
                tqdm_class=SlowProgress,
            )
            return Path(folder)
        except Exception as error:  # the client also lets its HTTP library's errors through
            # The hub's own errors explain themselves, as that of a gated repository does.
            cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
            raise OSError(
                f"{self.name}: no such folder, and the download from the hub failed: "
                + " ".join(str(cause).split())
            ) from error

    @functools.cached_property
    def files(self) -> list[str]:
        """The names of its files. Without the hub, those in the cache."""
        with models_extra():
            import huggingface_hub as hub
        try:
            return sorted(hub.list_repo_files(self.name, revision=self.revision))
        except Exception:  # `fetch` then finds the cached folder, or reports the cause
            folder = self.fetch(None, "config.json")
            return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*"))

    @property
    def ggufs(self) -> list[str]:
        """Its models in GGUF, each by its first file."""
        names = (x for x in self.files if x.endswith(".gguf") and not _NOT_A_MODEL.search(x))
        return [x for x in names if not (part := _PART.fullmatch(x)) or int(part[2]) == 1]

    def has_only_gguf(self) -> bool:
        return bool(self.ggufs) and not any(x.endswith(".safetensors") for x in self.files)

    def gguf_of_type(self, tag: str) -> str:
        """The first file that has the tag as a whole word of its name, as in llama.cpp."""
        for wanted in _USUAL_TYPES if tag == "latest" else (tag,):
            word = re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
            if found := next(filter(word.search, self.ggufs), None):
                return found
        if tag == "latest" and self.ggufs:
            return self.ggufs[0]
        raise self.choose(f"it has no GGUF file of type {tag}")

    def choose(self, cause: str) -> FileNotFoundError:
        advice = f"; give {self.name}:FILE with one of {', '.join(self.ggufs)}"
        return FileNotFoundError(f"{self.name}: {cause}{advice if self.ggufs else ''}")


def split_parts(name: str) -> list[str]:
    """The names of all the files of a split GGUF, given the first. Any other name stands alone."""
    part = _PART.fullmatch(name)
    if not part or not int(part[3]):
        return [name]
    names = [f"{part[1]}-{i:05}-of-{part[3]}.gguf" for i in range(1, int(part[3]) + 1)]
    if name != names[0]:
        raise ValueError(f"{name}: this is one file of a split set; give the first, {names[0]}")
    return names
