"""A folder's tokenizer files, read at once and parsed on first use. A loaded model needs none."""

from pathlib import Path

from metalrt.models._source import read_json, refuse_pointer

_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.json"),
    *("config.json", "generation_config.json", "chat_template.jinja"),
    "additional_chat_templates/*.jinja",
)
_OTHER_FORMATS = ("tokenizer.model", "vocab.json", "tekken.json")


class Files:
    """The bytes of each file by its name, and the names of any tokenizers in other formats."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = (path for name in _NAMES for path in folder.glob(name))
        self.contents = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.others = [x for x in _OTHER_FORMATS if (folder / x).exists()]

    def text(self, name: str) -> str:
        refuse_pointer(self.folder / name, self.contents[name])
        try:
            return self.contents[name].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.folder / name}: damaged: {error}") from None

    def settings(self, name: str) -> dict[str, object]:
        return read_json(self.folder / name, self.contents[name]) if name in self.contents else {}
