"""Where episodes come from. The rest of flatworld uses it through these names alone, and it imports only support/.

`open_source` detects a dataset's format, and a new one needs only a line in FORMATS.
"""

from sources import findings
from sources.base import MOST_CHOICES, Episode, Files, Source, as_matrix, walk
from sources.caches.episodes import EpisodeCache
from sources.caches.scenes import SceneCache
from sources.caches.text import TextCache
from sources.clips import open_video
from sources.formats import collected
from sources.formats.arrays import Arrays
from sources.formats.collected import Collected
from sources.formats.ctrlworld import CtrlWorld
from sources.formats.first_frames import FirstFrames
from sources.formats.lance_tables import Lance
from sources.formats.lerobot import LeRobot
from sources.formats.number_files import cells_by_line, numbers_in_cell
from sources.formats.rlds import Rlds
from sources.formats.scenes import Scene, Scenes, frame_lines, parse_scene
from sources.formats.shards import Shards
from sources.formats.videos import Videos
from sources.frames import fit, fit_all
from sources.opening import open_as_asked, open_environment, open_source
from sources.order import telling
from sources.splits import find_sides
from sources.worlds import push, push_demos
from sources.worlds import shapes as geometry
from sources.worlds.environment import MOST_STEPS, Environment, Simulator, State
from sources.worlds.gym import load_triton
from sources.worlds.physics import draw_scene
from sources.worlds.shapes import Shapes
from sources.worlds.world import Canvas, World

FORMATS: list[type[Source]] = [LeRobot, Collected, CtrlWorld, Rlds, Lance, Shards, Arrays, Scenes, Videos]

# fmt: off
__all__ = [
    # Opening datasets, and checking them
    "Episode", "Files", "Source", "find_sides", "findings", "open_as_asked", "open_source", "walk",
    # Their caches
    "EpisodeCache", "SceneCache", "TextCache",
    # Worlds that can be stepped
    "MOST_STEPS", "Canvas", "Environment", "Simulator", "State", "World", "load_triton", "open_environment", "push",
    "push_demos",
    # Physics scenes
    "Scene", "Shapes", "draw_scene", "frame_lines", "geometry", "parse_scene",
    # Formats that flatworld writes itself
    "FirstFrames", "LeRobot", "collected",
    # Reading frames, tables and names as the formats do
    "MOST_CHOICES", "as_matrix", "cells_by_line", "fit", "fit_all", "numbers_in_cell", "open_video", "telling",
]
# fmt: on
