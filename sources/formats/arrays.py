"""Array stores: HDF5, zarr and npz, one or many, with their frames inside or beside them.

These are the files of robomimic, LIBERO, Minari, ALOHA, Diffusion Policy, UMI, Dreamer, DROID and stable-worldmodel.
"""

import posixpath
import re
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from sources.base import Files, natural, numbers_in
from sources.formats.array_files import HDF5, ZARR_MARKERS, ColumnFiles, NpzTree, Tree, open_tree, reading
from sources.formats.array_layouts import Part, flat_columns, of_environment, parts_of
from sources.formats.array_media import Media, view_of
from sources.formats.pairing import Notes, cameras_by_key, telling_keys
from sources.formats.roles import as_text, first_named, flattened
from sources.formats.tables import Table, Tables, has_pictures
from sources.frames import IMAGES, VIDEOS
from sources.splits import SIDES, named_held_out, sides_in
from support.errors import InputError, raise_if_passing, require

DROID_ACTIONS = ["action/cartesian_position", "action/gripper_position"]
LIBERO_MARKS = ("macros_image_convention", "bddl_file_name", "problem_name")


def stores_in(files: Files) -> list[str]:
    """Files, and the folders of zarr stores and of stable-worldmodel's columns. Nothing inside those counts again."""
    folders: set[str] = set()
    markers = [name for name in files if posixpath.basename(name) in (*ZARR_MARKERS, "ep_len.npz")]
    for name in sorted(markers, key=lambda name: name.count("/")):
        if not any(parent in folders for parent in parents_of(name)):
            folders.add(posixpath.dirname(name))
    single = [name for name in files if name.lower().endswith((*HDF5, ".npz", ".zarr.zip"))]
    return sorted([*folders, *(name for name in single if folders.isdisjoint(parents_of(name)))], key=natural)


def parents_of(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts))]


def columns_of(tree: Tree, part: Part) -> dict[str, Any]:
    with reading(tree.path):
        return tree.columns(part.group) if part.group else flat_columns(tree)


def validation_names(tree: Tree) -> set[str]:
    """The groups that robomimic's filter key holds out."""
    masks = tree.columns("mask") if "mask" in tree.groups("") else {}
    return {as_text(name) for key, names in masks.items() if SIDES.get(key) == "val" for name in names[:]}


class Arrays(Tables):
    @staticmethod
    def find(files: Files) -> set[str]:
        return {""} if stores_in(files) else set()

    @staticmethod
    def divide(path: Path, files: Files) -> list[str]:
        """A flat HDF5 or zarr store is a dataset, or one side of a split. A stray file beside videos is none."""
        stores = stores_in(files)
        has_media = any(name.lower().endswith(VIDEOS + IMAGES) for name in files)
        for store in stores[:20]:
            try:
                tree = open_tree(path / store)
                [first, *_] = parts_of(tree)
                table = Table(tree.path, columns_of(tree, first), None)
                is_whole = has_pictures(table)
            except InputError as error:
                raise_if_passing(error)
                continue
            has_actions = any("action" in key.lower() for key in table.columns)
            is_flat = first.rows is not None and not isinstance(tree, NpzTree)
            if isinstance(tree, ColumnFiles) or (is_whole and (is_flat or len(stores) == 1)):
                return [""] if any(sides_in(stores)) or any(named_held_out(stores)) else stores
            if is_whole or (has_actions and has_media):
                return [posixpath.commonpath([posixpath.dirname(store) for store in stores]) if is_whole else ""]
        if has_media:
            return []
        return stores if len(stores) == 1 else [""]

    def open(self) -> None:
        self.stores = stores_in(self.files) or [""]
        name = (self.stores[0] or self.path.name).lower()
        is_npz = name.endswith(".npz") or "ep_len.npz" in self.files
        self.format = "hdf5" if name.endswith(HDF5) else "npz" if is_npz else "zarr"
        self.media = Media(self.path, self.files, self.stores)
        self.open_tree = lru_cache(maxsize=8)(open_tree)  # files stay open no longer than their source
        self.flat: dict[Tree, dict[str, Any]] = {}  # the columns of the flat store that was used last
        self.validation: dict[str, set[str]] = {}  # by store
        self.parts = self.list_parts()
        of_stores = dict(zip(self.stores, telling_keys(self.stores)))
        self.keys = [
            of_stores[store] + (() if part.number is None else (str(part.number),)) for store, part in self.parts
        ]
        self.paired = cameras_by_key(self.keys, self.media.files)
        stores = set(self.stores)
        self.beside = [name for name in self.files if stores.isdisjoint([name, *parents_of(name)])]
        self.beside += self.outer_files
        stems = [posixpath.splitext(store or f"../{self.path.name}")[0] for store in self.stores]
        self.notes_beside = Notes(self.path, self.beside, self.keys, stems)
        self.follow_conventions(next(self.first_tables()))

    def follow_conventions(self, table: Table) -> None:
        """What the writers of these files know, and the columns do not say."""
        columns = table.columns
        self.upside_down = as_text(table.attributes.get("macros_image_convention")) == "opengl"
        if self.upside_down:
            self.notes.append("its frames are stored upside down, and are turned over")
        is_droid = DROID_ACTIONS[0] in columns
        self.choose_columns(table, [key for key in DROID_ACTIONS if key in columns and is_droid])

        is_dreamer = self.format == "npz" and ("is_first" in columns or "discount" in columns)
        has_time_steps = bool(first_named(columns, ("step_type",))) and "next_step_type" not in columns
        self.rewards_are_for_arriving = is_dreamer or has_time_steps or "ep_len" in columns
        if first_named(table.attributes, LIBERO_MARKS):
            self.choose_lead("to", "as LIBERO has it")
            self.early_states = ("states",)
        else:
            self.lead_by_first_rows(table)

        if is_droid:
            self.fps = 15.0
        elif "observations/qpos" in columns:
            self.fps = 50.0  # ALOHA's
        else:
            self.take_rate_of_videos(table)
        for key in first_named(table.attributes, ("fps", "control_freq")):
            rate = table.attributes[key]
            if re.fullmatch(r"[0-9]+\.?[0-9]*", str(rate)) and float(rate) > 0:
                self.fps = float(rate)
                self.has_rate_from_beside = key in self.notes_beside.of(self.keys[0])

    def unused_files(self) -> list[str]:
        used = set(self.notes_beside.used)
        for index in range(len(self.parts)) if len(self.readings) < len(self.cameras) else ():
            cameras = self.cameras_beside(index)
            used.update(file for camera in self.cameras for file in self.media.files.get(cameras.get(camera, ""), []))
        return [name for name in self.beside if name not in used]

    def outer_stamps(self) -> Files:
        return {name: stamp for name, stamp in self.outer_files.items() if name in self.notes_beside.used}

    def cameras_beside(self, index: int) -> dict[str, str]:
        store, part = self.parts[index]
        return self.media.of(store, part.number) or self.paired.get(self.keys[index], {})

    def version(self, store: str) -> Any:
        return (posixpath.basename(store), *self.files[store]) if store in self.files else self.all_stamps

    def tree(self, store: str) -> Tree:
        return self.open_tree(self.path / store)

    def list_parts(self) -> list[tuple[str, Part]]:
        """If a first HDF5 file is one episode, the others are taken to be, and are not opened until they are read."""
        parts: list[tuple[str, Part]] = []
        one_each = False
        for store in self.stores:
            try:
                own = [Part("")] if one_each else parts_of(self.tree(store))
                one_each = self.format != "npz" and own == [Part("")] and (one_each or not parts)
            except InputError as error:
                raise_if_passing(error)
                own = [Part("", problem=str(error))]
            parts += [(store, part) for part in own]
        return parts

    @cached_property
    def names(self) -> list[str]:
        several = len(self.stores) > 1
        return [f"{store}/{part.name}".strip("/") if several else part.name or store for store, part in self.parts]

    @cached_property
    def numbers(self) -> list[int]:
        """The pieces of Dreamer's chunks all count from 0, so there the chunk's number is added."""
        of_stores = dict(zip(self.stores, numbers_in(self.stores) if len(self.stores) > 1 else [0]))
        return [(part.number or 0) + (0 if part.group else of_stores[store]) for store, part in self.parts]

    def table(self, index: int) -> Table:
        store, part = self.parts[index]
        require(not part.problem, part.problem)
        tree = self.tree(store)
        if part.rows is None:
            is_one = part.group or parts_of(tree) == [part]
            require(is_one, "it holds several episodes, and the first file holds one")
            columns = columns_of(tree, part)
        else:
            columns = self.flat.get(tree) or columns_of(tree, part)
            self.flat = {tree: columns}
        version = [self.version(store), part.group if part.env is None else part.env]
        table = Table(tree.path, of_environment(columns, part.env), version, part.rows)
        table.attributes = self.notes_beside.of(self.keys[index])
        with reading(tree.path):
            for group in dict.fromkeys(["", posixpath.dirname(part.group), part.group]):
                table.attributes |= flattened(tree.attributes(group))
            if part.group and store not in self.validation:
                self.validation[store] = validation_names(tree)
        if self.validation.get(store):
            table.split = "val" if part.name in self.validation[store] else "train"
        if self.media.files and not (store and has_pictures(table)):  # beside whole stores, videos are previews
            cameras = self.cameras_beside(index)
            table.media = {camera: view_of(self.path, self.media.files[name]) for camera, name in cameras.items()}
        if DROID_ACTIONS[0] in columns:
            table.attributes = self.media.metadata(posixpath.dirname(store)) | table.attributes
            table.may_lack = 1
        return table
