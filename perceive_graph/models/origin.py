"""Tells whether a model still has the weights that it came with."""

from collections.abc import Mapping

from torch import Tensor

_SAMPLES = 257  # of each tensor; training and merging change nearly all of a tensor's entries


class Origin:
    """A sample of the weights, by their names in the state dict."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._samples = _samples(state)

    def matches(self, state: Mapping[str, Tensor]) -> bool:
        """A change of dtype or device does not count."""
        return all(
            name in self._samples and self._samples[name].to(now.dtype).equal(now)
            for name, now in _samples(state).items()
        )


def _samples(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: each.flatten()[:: each.numel() // _SAMPLES + 1].to("cpu", copy=True)
        for name, each in state.items()
        if type(each) is Tensor and each.is_floating_point() and not each.is_meta
    }
