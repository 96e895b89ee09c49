"""Work on the host runs on NumPy 2 where that is installed, and on torch where it is not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from perceive_graph.codegen.carried.host_array import HostArray, as_host
from perceive_graph.codegen.carried.host_functions import HostFunctions


def _installed_numpy() -> Any:
    try:
        numpy = import_module("numpy")
    except ImportError:
        return None
    return numpy if int(numpy.__version__.split(".")[0]) >= 2 else None


def _unwrapping(function: Any) -> Any:
    def call(data: Any, **options: Any) -> Any:
        if not isinstance(data, HostArray):
            return function(data, **options)
        tensor = data.tensor.detach()
        if type(data) is not HostArray:  # a subclass holds more, which must live as long
            vars(tensor)["base"] = data
        return tensor.to(**options, copy=function is torch.tensor)

    return call


def _wrapped(tensor: torch.Tensor, force: bool = False) -> HostArray:
    tensor = tensor.detach().cpu()
    if not tensor.dtype.is_signed and tensor.itemsize > 1:
        wide = tensor.long()
        tensor = wide.where(wide >= 0, torch.iinfo(torch.int64).max)
    return as_host(tensor)


if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from_numpy, to_numpy = torch.from_numpy, torch.Tensor.numpy
    new_tensor, to_tensor = torch.tensor, torch.as_tensor
elif np := _installed_numpy():
    NDArray = np.ndarray
    from_numpy, to_numpy = torch.from_numpy, torch.Tensor.numpy
    new_tensor, to_tensor = torch.tensor, torch.as_tensor
else:
    np, NDArray = HostFunctions(), HostArray
    from_numpy, to_numpy = _unwrapping(torch.as_tensor), _wrapped
    new_tensor, to_tensor = _unwrapping(torch.tensor), from_numpy

__all__ = ["NDArray", "from_numpy", "new_tensor", "np", "to_numpy", "to_tensor"]
