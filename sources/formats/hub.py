"""hf:OWNER/NAME, a dataset on the Hugging Face hub, which is kept in that library's own cache."""

import re
from pathlib import Path

from support.errors import InputError, first_line, require

ADDRESS = re.compile(r"hf:(?://datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.*))?")


def download(text: str) -> tuple[Path, str]:
    """Its folder, once all that is missing has been fetched, and its name. Offline, the cached copy is used."""
    import huggingface_hub

    match = ADDRESS.fullmatch(text)
    if match is None or ".." in text.split("/"):
        raise InputError(f"{text} is not hf:OWNER/NAME, with @REVISION or /FOLDER after it if need be")
    name, revision, inside = match.groups()
    inside = (inside or "").strip("/")
    patterns = [inside, f"{inside}/*"] if inside else None
    try:
        folder = huggingface_hub.snapshot_download(
            name, repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    except Exception as error:  # those of its HTTP library are among them, and that library differs by version
        remedy = "Check the name and the network, and for a private or gated dataset run `hf auth login`."
        raise InputError(f"{text} cannot be downloaded: {first_line(error)} {remedy}") from error
    require(Path(folder, inside).exists(), f"{text}: the dataset has no {inside}")
    return Path(folder, inside), name.replace("/", "-")
