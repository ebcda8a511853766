"""Videos and numbered images that lie beside an array store, and are its cameras."""

import posixpath
import re
from collections import defaultdict
from pathlib import Path

from sources.base import Files
from sources.clips import Clip
from sources.formats.sequences import sequences
from sources.frames import VIDEOS
from sources.views import ImageFiles, View
from support.storage.files import read_json

EPISODE = re.compile(r"(?<![a-z])(?:ep|episode|demo|traj|trajectory)[_-]?([0-9]+)", re.IGNORECASE)
PLAIN_WORDS = re.compile(r"\b(recordings|MP4|videos?|images?)/|_?step_?#|#")  # they do not tell cameras apart
DROID_CAMERAS = ("wrist", "ext1", "ext2")


def camera_name(rest: str) -> str:
    """From what is left of a file's path, once the episode is taken out."""
    return re.sub("/+", "/", PLAIN_WORDS.sub("", rest)).strip("/_-. ") or "video"


def media_in(files: Files) -> dict[str, list[str]]:
    """The files of each video and each sequence of images, by a name without an ending."""
    videos = [name for name in files if name.lower().endswith(VIDEOS) and "-stereo." not in name]
    media = {name.rpartition(".")[0]: [name] for name in videos}
    for name, images in sequences(files).items():
        is_numbered = EPISODE.search(posixpath.basename(images[0]))
        media[re.sub(r"[0-9]+\.\w+$", "#", images[0]) if is_numbered else name] = images
    return media


def view_of(root: Path, files: list[str]) -> View:
    paths = [root / file for file in files]
    return Clip(paths[0]) if paths[0].name.lower().endswith(VIDEOS) else ImageFiles(paths)


class Media:
    """It pairs them with episodes by name: by a store's own name, by an episode's number, or by a folder to itself."""

    def __init__(self, root: Path, files: Files, stores: list[str]) -> None:
        self.root = root
        self.files = media_in(files)
        self.in_folder: dict[str, list[str]] = defaultdict(list)  # each folder's stores
        for store in stores:
            self.in_folder[posixpath.dirname(store)].append(store)
        self.below: dict[str, list[str]] = defaultdict(list)  # the media in and below each of those folders
        self.by_number: dict[tuple[str, int | None], list[str]] = defaultdict(list)
        self.by_stem: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in self.files:
            folder = posixpath.dirname(name)
            while folder and folder not in self.in_folder:
                folder = posixpath.dirname(folder)
            if folder not in self.in_folder:  # then they are in a folder beside the stores' own
                folder = posixpath.dirname(stores[0])
            rest = name.removeprefix(f"{folder}/")
            self.below[folder].append(name)
            if match := EPISODE.search(rest):
                self.by_number[folder, int(match[1])].append(name)
            for part in set(rest.split("/")):
                self.by_stem[folder, part].append(name)

    def of(self, store: str, number: int | None) -> dict[str, str]:
        """The cameras of a store's episode with this number, or with None, of a store that is one episode."""
        folder = posixpath.dirname(store)
        stem = posixpath.basename(store).partition(".")[0]
        if number is None and (match := EPISODE.search(stem)):
            number = int(match[1])
        rests = {name: name.removeprefix(f"{folder}/") for name in self.by_number.get((folder, number), [])}
        cameras = {camera_name(EPISODE.sub("", rest, 1)): name for name, rest in rests.items()}
        if number is None or (not cameras and EPISODE.search(stem)):
            is_alone = len(self.in_folder[folder]) == 1
            for name in self.below[folder] if is_alone else self.by_stem.get((folder, stem), []):
                parts = name.removeprefix(f"{folder}/").split("/")
                cameras[camera_name("/".join(part for part in parts if part != stem))] = name
        if cameras and all(camera.isdecimal() for camera in cameras):
            roles = self.roles(folder, sorted(cameras))
            cameras = {role: cameras[serial] for role, serial in roles.items() if serial in cameras}
        return dict(sorted(cameras.items()))

    def metadata(self, folder: str) -> dict[str, object]:
        """Raw DROID's, about the episode in this folder."""
        files = sorted((self.root / folder).glob("metadata*.json"))
        return read_json(files[0]) if files else {}

    def roles(self, folder: str, serials: list[str]) -> dict[str, str]:
        """Raw DROID names videos by their cameras' serial numbers, which differ from robot to robot."""
        metadata = self.metadata(folder)
        named = {role: str(metadata[key]) for role in DROID_CAMERAS if (key := f"{role}_cam_serial") in metadata}
        return named or {f"camera_{place}": serial for place, serial in enumerate(serials)}
