"""`metrics.Means`, which turned a mean into dB if its name said "psnr"."""

from collections.abc import Hashable

from torch import Tensor

from support.metrics import Averages


class Means(Averages):
    def add(self, name: str, values: Tensor, episode: Hashable = None) -> None:
        super().add(name, values, episode)
        if "psnr" in name.split("/")[-1]:
            self.in_decibels.add(name)
