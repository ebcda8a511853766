"""`metrics.Means`, which turned a mean into dB if its name said "psnr"."""

from torch import Tensor

from support.metrics import Averages


class Means(Averages):
    def add(self, name: str, values: Tensor) -> None:
        super().add(name, values)
        if "psnr" in name.split("/")[-1]:
            self.in_decibels.add(name)
