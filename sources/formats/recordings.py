"""Videos or numbered images with a file of actions beside each, and perhaps files of states and rewards too."""

import re
from collections import defaultdict
from functools import cached_property

import numpy as np

from sources import ends
from sources.align import align
from sources.base import natural
from sources.formats import roles
from sources.formats.array_media import media_in, view_of
from sources.formats.number_files import NUMBER_FILES, TEXT_FILES, empty_rows, read_columns
from sources.formats.pairing import PLAIN_WORDS, Key, Notes, cameras_by_key, key_of, stem_key
from sources.formats.tables import Table, Tables
from support.errors import InputError, raise_if_passing, require

# A file whose name has no other words holds the actions.
FOR_ACTIONS = {"act", "acts", "cmd", "command", "commands", "control", "controls", "input", "inputs", "log", "logs"}
FOR_ACTIONS |= {"csv", "npy", "pt", "traj", "trajectory", *PLAIN_WORDS, *roles.ACTION_WORDS}
OUTCOMES = {*roles.REWARDS, *roles.SUCCESSES, "done", "dones", "terminal", "terminated", "truncated"}
ROLE_WORDS = roles.ACTION_WORDS | roles.STATE_WORDS | roles.SENSED_WORDS | OUTCOMES | set(roles.TIMES)
COUNTER = re.compile(r"(frame|step|row)[ _]?(id|idx|index|no|num|number)?|index|idx|unnamed: 0", re.IGNORECASE)
NO_ACTION = {"episode", "id", *ROLE_WORDS} - roles.ACTION_WORDS - {"qpos"}


class Recordings(Tables):
    """An episode is named by the words and numbers that its files share with videos. Their other words give a role."""

    format = "videos with actions"

    def open(self) -> None:
        self.media = media_in(self.files)
        in_media = {word for name in self.media for word in key_of(name)} - ROLE_WORDS
        self.sides: dict[Key, dict[str, Key]] = defaultdict(dict)  # each episode's files of numbers, with their roles
        for name in sorted((name for name in self.files if name.lower().endswith(NUMBER_FILES)), key=natural):
            words = stem_key(name)
            key = tuple(word for word in words if word in in_media or word.isdecimal())
            role = tuple(word for word in words if word not in key)
            if not name.lower().endswith(".txt") or ROLE_WORDS.intersection(role):
                self.sides[key][name] = role
        if len(self.sides) > 1:
            self.sides.pop((), None)  # a file that names no episode
        self.paired = cameras_by_key(self.sides, self.media)
        require(self.paired, "no file of numbers has a video's name or number in its own")
        self.keys = list(self.sides)
        self.notes_beside = Notes(self.path, self.files, self.keys, self.media)

        table = next(self.first_tables())
        self.choose_columns(table, self.unlabelled(table))
        require(self.action_keys, self.no_actions)
        self.lead_by_first_rows(table)
        self.take_rate_of_videos(table)
        self.require_in_step()

    def require_in_step(self) -> None:
        """If none of the first episodes is, the files are about something else, and the videos are still of use."""
        problems = []
        for index in range(min(len(self.names), 8)):
            try:
                align(self, index, self.max_trim)
                return
            except InputError as error:
                raise_if_passing(error)
                problems.append(f"{self.names[index]}: {error}")
        raise InputError(f"{problems[0]}. Rows at another rate than the video need a `time` column")

    @cached_property
    def names(self) -> list[str]:
        return [next(iter(files)) for files in self.sides.values()]

    def unlabelled(self, table: Table) -> list[str]:
        """The columns of the file of actions that are nothing else. In a log, those that are called actions suffice."""
        keys = [key for key, column in table.columns.items() if "/" not in key and column.dtype.kind in "iufb"]
        keys = [key for key in keys if len(table.columns[key].shape) and NO_ACTION.isdisjoint(roles.words_of(key))]
        keys = [key for key in keys if not (COUNTER.fullmatch(key) or key.lower() in roles.TIMES)]
        keys = [key for key in keys if not roles.first_named([key], ends.FLAGS)]
        has_own_file = any(roles.ACTION_WORDS.intersection(role) for role in self.sides[self.keys[0]].values())
        return [] if not has_own_file and any(key.lower().startswith("action") for key in keys) else keys

    def table(self, index: int) -> Table:
        key = self.keys[index]
        require(self.paired.get(key), "no video has its name or number")
        media = {camera: view_of(self.path, self.media[name]) for camera, name in self.paired[key].items()}
        columns = {}
        for name, role in self.sides[key].items():
            holds_actions = FOR_ACTIONS.issuperset(role)
            group = "_".join(word for word in role if word not in PLAIN_WORDS)
            for header, column in read_columns(self.file(name)).items():
                if COUNTER.fullmatch(header) and column.dtype.kind in "iuf":
                    counts_up = (np.diff(column, axis=0) == 1).all()
                    require(counts_up, f"{header} in {name} does not count up by one, so rows are missing or shuffled")
                if holds_actions:
                    columns[header or "action"] = column
                else:
                    columns[f"{group}/{header or group}"] = column
            if name.lower().endswith(TEXT_FILES) and (empty := empty_rows(self.file(name))):
                lacking = min(map(len, media.values())) - len(column)
                require(not 0 < lacking <= len(empty), f"{name} line {empty[-1]} has no values, and a frame has no row")
        path = self.file(self.names[index])
        return Table(path, columns, None, attributes=self.notes_beside.of(key), media=media)

    def unused_files(self) -> list[str]:
        used = {name for files in self.sides.values() for name in files} | self.notes_beside.used
        for cameras in self.paired.values():
            used.update(file for camera in self.cameras for file in self.media.get(cameras.get(camera, ""), []))
        return [name for name in self.files if name not in used]
