"""The LOOK/THINK masks as plain functions, for code that was written against such functions.

The bundled specs decide what is visible. Small results are stretched from tables that they give.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from perceive_graph.binding.inputs import as_tensor, require_tag_on_valid, to_host
from perceive_graph.errors import BindError
from perceive_graph.masks.tokens import Array
from perceive_graph.perceive_tables import (
    ids_after_question,
    seen_by_answer,
    seen_by_span,
    spec_for,
)
from perceive_graph.spec import Spec
from perceive_graph.targets import dense

__all__ = [
    "PerceiveDeliberateLayout",
    "build_answer_decode_mask",
    "build_perceive_deliberate_mask",
    "build_perceive_deliberate_positions",
]

_SMALL_MASK = 2**21  # cells per item, or in all if they must travel to a device


@dataclass(frozen=True)
class PerceiveDeliberateLayout:
    """The sizes of the prompt, the question, the LOOK/THINK pairs and the answer."""

    multimodal_length: int
    question_length: int
    num_pairs: int
    answer_input_length: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < (least := int(name != "answer_input_length")):
                raise BindError(f"{name} must be at least {least}, not {value}")

    @property
    def num_latent_tokens(self) -> int:
        return self.num_pairs * 2

    @property
    def question_start(self) -> int:
        return self.multimodal_length

    @property
    def latent_start(self) -> int:
        return self.question_start + self.question_length

    @property
    def answer_start(self) -> int:
        return self.latent_start + self.num_latent_tokens

    @property
    def sequence_length(self) -> int:
        return self.answer_start + self.answer_input_length

    @property
    def question_slice(self) -> slice:
        return slice(self.question_start, self.latent_start)

    @property
    def answer_slice(self) -> slice:
        return slice(self.answer_start, self.sequence_length)

    @property
    def look_indices(self) -> tuple[int, ...]:
        return tuple(range(self.latent_start, self.answer_start, 2))

    @property
    def think_indices(self) -> tuple[int, ...]:
        return tuple(range(self.latent_start + 1, self.answer_start, 2))


def build_perceive_deliberate_mask(
    layout: PerceiveDeliberateLayout,
    multimodal_attention_mask: torch.Tensor,
    question_attention_mask: torch.Tensor,
    answer_input_attention_mask: torch.Tensor | None = None,
    *,
    multimodal_visual_mask: torch.Tensor | None = None,
    local_visual_chain: bool = False,
    transition_conditioned: bool = False,
    question_visible_through_pair: int = 1,
    disable_chain_links: bool = False,
    disable_late_visual: bool = False,
    final_pair_only: bool = False,
) -> torch.Tensor:
    """Bool [B, 1, L, L], True where visible."""
    size = multimodal_attention_mask.shape[0] if multimodal_attention_mask.ndim else 1
    prompt_shape = size, layout.multimodal_length
    prompt = _mask("multimodal_attention_mask", multimodal_attention_mask, prompt_shape)
    question_shape = size, layout.question_length
    question = _mask("question_attention_mask", question_attention_mask, question_shape)
    answer = prompt[:, :0]
    if layout.answer_input_length:
        answer_shape = size, layout.answer_input_length
        answer = _mask("answer_input_attention_mask", answer_input_attention_mask, answer_shape)
    elif answer_input_attention_mask is not None and answer_input_attention_mask.numel():
        raise BindError("answer_input_attention_mask has tokens, but the layout has no answer")

    visual = None
    if transition_conditioned or local_visual_chain:
        if not 1 <= question_visible_through_pair <= layout.num_pairs:
            raise BindError(
                f"question_visible_through_pair must be between 1 and {layout.num_pairs}, "
                f"not {question_visible_through_pair}"
            )
        visual = _mask("multimodal_visual_mask", multimodal_visual_mask, prompt_shape)
        require_tag_on_valid("multimodal_visual_mask", visual, prompt)

    name = _variant(local_visual_chain, final_pair_only, transition_conditioned)
    params: dict[str, int] = {}
    if name in ("perceive_deliberate", "transition_conditioned"):
        params = {"chain_links": not disable_chain_links, "late_visual": not disable_late_visual}
    if name == "transition_conditioned":
        params["question_pairs"] = math.ceil(question_visible_through_pair)
    device = multimodal_attention_mask.device
    spec = spec_for(name, layout.num_pairs, **params)
    if layout.sequence_length**2 * (1 if device.type == "cpu" else max(1, size)) <= _SMALL_MASK:
        return as_tensor(_stretched(spec, prompt, question, answer, visual), device)
    return dense(
        spec.bind(prompt=prompt, question=question, answer=answer, visual=visual, device=device)
    )


def _stretched(
    spec: Spec, prompt: Array, question: Array, answer: Array, visual: Array | None
) -> Array:
    untagged, tagged = seen_by_span(spec)
    size, latents = len(prompt), len(untagged) - 3
    widths = np.array([prompt.shape[1], question.shape[1], *[1] * latents, answer.shape[1]])
    valid = np.concatenate([prompt, question, np.ones((size, latents), bool), answer], axis=1)
    rows = untagged.repeat(widths, axis=1) & valid[:, None]
    if visual is not None:
        np.copyto(rows[..., : widths[0]], tagged[:, None], where=visual[:, None])
    mask: Array = rows.repeat(widths, axis=1)
    length = valid.shape[1]
    line = np.arange(2 * length) < length  # each row of the triangle is a window on this
    mask &= np.ndarray((length, length), bool, line, offset=length - 1, strides=(-1, 1))
    mask.reshape(size, length * length)[:, :: length + 1] = True
    return mask[:, None]


def build_perceive_deliberate_positions(
    layout: PerceiveDeliberateLayout,
    multimodal_position_ids: torch.Tensor,
    multimodal_attention_mask: torch.Tensor,
    question_attention_mask: torch.Tensor,
    answer_input_attention_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """[3, B, L]: the prompt's M-RoPE ids, and text positions that count on from them."""
    size = multimodal_attention_mask.shape[0]
    prompt_shape = size, layout.multimodal_length
    _require_shape("multimodal_position_ids", multimodal_position_ids, (3, *prompt_shape))
    if layout.answer_input_length and answer_input_attention_mask is None:
        raise BindError("answer_input_attention_mask is required, since the layout has an answer")
    prompt = _broadcast("multimodal_attention_mask", multimodal_attention_mask, prompt_shape)
    question_shape = size, max(1, question_attention_mask.shape[-1])
    question = _broadcast("question_attention_mask", question_attention_mask, question_shape)
    given = to_host("multimodal_position_ids", multimodal_position_ids)
    if given.dtype.kind not in "iu":
        raise BindError(f"multimodal_position_ids must hold integers, not {given.dtype}")

    # Only the prompt and the question hold data. The rest is the spec's, moved along.
    rest = ids_after_question(layout.num_pairs, layout.answer_input_length)
    latent_start = layout.question_start + question_shape[1]
    ids = np.empty((3, size, latent_start + len(rest)), np.int64)
    ids[..., : layout.question_start] = given
    largest = np.maximum.reduce(ids[..., : layout.question_start])
    start = np.maximum.reduce(largest, axis=1, keepdims=True, initial=-1, where=prompt) + 1
    counted = question.cumsum(axis=1)
    ids[..., layout.question_start : latent_start] = start + (counted - 1) * question
    ids[..., latent_start:] = start + counted[:, -1:] + rest
    return as_tensor(ids, multimodal_position_ids.device)


def build_answer_decode_mask(
    layout: PerceiveDeliberateLayout,
    question_attention_mask: torch.Tensor,
    generated_attention_mask: torch.Tensor,
    *,
    local_visual_chain: bool = False,
    final_pair_only: bool = False,
    transition_conditioned: bool = False,
) -> torch.Tensor:
    """Bool [B, 1, 1, keys] for the newest answer token, which ends `generated_attention_mask`."""
    if generated_attention_mask.ndim != 2:
        shape = list(generated_attention_mask.shape)
        raise BindError(f"generated_attention_mask must have shape [B, n], not {shape}")
    size, generated = generated_attention_mask.shape
    question_shape = size, layout.question_length
    question = _mask("question_attention_mask", question_attention_mask, question_shape)
    name = _variant(local_visual_chain, final_pair_only, transition_conditioned)
    seen = seen_by_answer(spec_for(name, layout.num_pairs))
    answer_start = layout.answer_start
    row = np.empty((size, answer_start + generated), bool)
    row[:, : layout.question_start] = seen[0]
    row[:, layout.question_slice] = question & seen[1]
    row[:, layout.latent_start : answer_start] = seen[2:-2]
    if generated:
        row[:, answer_start:] = (
            _mask("generated_attention_mask", generated_attention_mask) & seen[-2]
        )
        row[:, -1] = seen[-1]
    return as_tensor(row[:, None, None], question_attention_mask.device)


def _variant(local_visual_chain: bool, final_pair_only: bool, transition_conditioned: bool) -> str:
    if local_visual_chain:
        return "local_visual_chain"
    if final_pair_only:
        return "final_pair_only"
    return "transition_conditioned" if transition_conditioned else "perceive_deliberate"


def _require_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise BindError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def _mask(name: str, tensor: torch.Tensor | None, shape: tuple[int, int] | None = None) -> Array:
    """Any value but 0 counts as valid."""
    if tensor is None:
        raise BindError(f"{name} is required for this layout and these flags")
    if shape:
        _require_shape(name, tensor, shape)
    return to_host(name, tensor).astype(bool, copy=False)


def _broadcast(name: str, tensor: torch.Tensor, shape: tuple[int, int]) -> Array:
    mask = _mask(name, tensor)
    try:
        return mask if mask.shape == shape else np.broadcast_to(mask, shape)
    except ValueError:
        raise BindError(f"{name} must have shape {list(shape)}, not {list(mask.shape)}") from None
