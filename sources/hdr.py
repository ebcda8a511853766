"""HDR video as ordinary sRGB-like frames. The formulas are those of ITU-R BT.2100, BT.2087 and BT.2408."""

from functools import cache
from typing import Any

import numpy as np

PQ = 16  # transfer characteristics, by their numbers in ITU-T H.273
HLG = 18
BT2020 = 9  # colour primaries, likewise
WHITE_NITS = 203  # what an ordinary frame's white is in HDR
KNEE = 0.75  # of white; brighter light is squeezed into the rest of the range
LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


@cache
def light_of_codes(transfer: int) -> np.ndarray:
    """For each 16-bit code: nits for PQ, and scene light from 0 to 1 for HLG."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        light = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return light.astype(np.float32)


def tone_mapped(frame: Any) -> np.ndarray:
    """A PyAV frame in PQ or HLG → (H, W, 3) uint8."""
    light = light_of_codes(frame.color_trc)[frame.to_ndarray(format="rgb48le")]
    if frame.color_trc == HLG:  # as a display of 1,000 nits shows it
        light = 1000 * light * (light @ LUMINANCE)[..., None] ** 0.2
    if frame.color_primaries == BT2020:
        light = light @ TO_BT709.T
    light = np.maximum(light / WHITE_NITS, 0)
    light = np.where(light < KNEE, light, KNEE + (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE)))
    return np.rint(255 * light ** (1 / 2.4)).astype(np.uint8)
