"""hf:OWNER/NAME, a dataset or a model on the Hugging Face hub, which is kept in that library's own cache."""

import re
from functools import cache
from pathlib import Path

from support.errors import InputError, first_line, require

ADDRESS = re.compile(r"hf:(?://(?:datasets/)?)?(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?")


@cache
def download(text: str, kind: str = "dataset", file: str = "") -> tuple[Path, str]:
    """Its folder, or only that `file` of it, and its name. What is missing is fetched; offline, the cache is used."""
    import huggingface_hub

    match = ADDRESS.fullmatch(text)
    if match is None or ".." in text.split("/"):
        raise InputError(f"{text} is not hf:OWNER/NAME, with @REVISION or /FOLDER after it if need be")
    name, revision, inside = match.groups()
    inside = "/".join(filter(None, [*(inside or "").split("/"), file]))
    patterns = [inside, f"{inside}/*"] if inside else None
    try:
        folder = huggingface_hub.snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=patterns)
    except Exception as error:  # those of its HTTP library are among them, and that library differs by version
        remedy = f"Check the name and the network, and for a private or gated {kind} run `hf auth login`."
        raise InputError(f"{text} cannot be downloaded: {first_line(error)} {remedy}") from error
    require(Path(folder, inside).exists(), f"{text}: the {kind} has no {inside}")
    return Path(folder, inside), name.replace("/", "-")
