"""FlashAttention, through the operators behind SDPA and `varlen_attn`.

Those two public functions prefer cuDNN on Hopper and Blackwell, which builds a graph for each
new shape, and ragged shapes are always new. The operators also align a causal mask at the bottom
right, as pieces need, where SDPA aligns it at the top left.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from perceive_graph.backends.planner.pieces import Kind
from perceive_graph.plugins import Scores

_VECTOR = 8  # the kernel loads 16 bytes at a time
_LARGEST_HEAD = 256
_MOST_ITEMS = 65535  # the height of a CUDA grid


def takes(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> bool:
    # It would draw dropout from the global generator. It also hides a score before it scales it.
    is_plain = scores.softcap is None and scores.bias is None and scores.sinks is None
    if not is_plain or scores.dropout_p or scores.scale <= 0:
        return False
    head_size = q.shape[3]
    if head_size != v.shape[3] or head_size % _VECTOR or head_size > _LARGEST_HEAD:
        return False
    if q.is_meta:
        return q.dtype in (torch.float16, torch.bfloat16)
    if not q.is_cuda or torch.version.hip:  # ROCm has other kernels behind the same operators
        return False
    # torch knows the chip, and what the user has switched off.
    parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, True)
    return torch.backends.cuda.can_use_flash_attention(parameters)


def reads_in_place(tensor: Tensor) -> bool:
    *strides, last = tensor.stride()
    is_aligned = all(each % _VECTOR == 0 for each in (*strides, tensor.storage_offset()))
    return last == 1 and is_aligned and len(tensor) <= _MOST_ITEMS


def whole(q: Tensor, k: Tensor, v: Tensor, kind: Kind, scale: float) -> Tensor:
    """One piece for each item, under torch's own autograd."""
    by_token = (each.transpose(1, 2) for each in (q, k, v))
    out: Tensor = torch.ops.aten._flash_attention_forward(
        *by_token, None, None, q.shape[2], k.shape[2], 0.0, kind == "causal", False, scale=scale
    )[0]
    return out.transpose(1, 2)


class Varlen(NamedTuple):
    """One call for pieces laid end to end, in the order of the operators' arguments.

    Its tensors are [tokens, heads, D].
    """

    row_offsets: Tensor  # int32 [pieces + 1]
    key_offsets: Tensor
    most_rows: int
    most_keys: int
    dropout_p: float
    is_causal: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, list[Tensor]]:
        """The output, and what else `backward` needs."""
        out, *state, _ = torch.ops.aten._flash_attention_forward(q, k, v, *self, False, scale=scale)
        return out, state

    def backward(self, tensors: list[Tensor], state: list[Tensor], scale: float) -> list[Tensor]:
        """The gradients of q, k and v. `tensors` are the output's gradient, q, k, v and output."""
        log_sum, *generator = state
        return list(
            torch.ops.aten._flash_attention_backward(
                *tensors, log_sum, *self, *generator, scale=scale
            )
        )
