"""The LOOK/THINK masks as plain functions, for code that was written against such functions.

These only translate arguments; the bundled specs decide what is visible. The test suite proves
those for all params, so no call waits for a proof.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.inputs import Inputs, as_tensor, to_host
from perceive_graph.compiler.binding.positions import position_ids
from perceive_graph.compiler.binding.side_by_side import bind_side_by_side
from perceive_graph.compiler.ir.definition import Definition
from perceive_graph.compiler.ir.instance import Instance, instantiate
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.compiler.language.loader import read_file
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.untraced import untraced
from perceive_graph.runtime.masks import dense

__all__ = [
    "PerceiveDeliberateLayout",
    "build_answer_decode_mask",
    "build_perceive_deliberate_mask",
    "build_perceive_deliberate_positions",
]


@dataclass(frozen=True)
class PerceiveDeliberateLayout:
    """The sizes of the prompt, the question, the LOOK/THINK pairs and the answer.

    They stand in that order. The properties say where each part lies in the sequence.

    Args:
        multimodal_length: The prompt's tokens, text and images alike, with padding.
        question_length: The question's tokens, with padding.
        num_pairs: How many times a LOOK token and a THINK token follow.
        answer_input_length: The answer's tokens, with padding; 0 before any is generated.

    >>> from perceive_graph.perceive import PerceiveDeliberateLayout
    >>> layout = PerceiveDeliberateLayout(5, 3, num_pairs=2, answer_input_length=4)
    >>> layout.question_start, layout.latent_start, layout.answer_start, layout.sequence_length
    (5, 8, 12, 16)
    >>> layout.num_latent_tokens, layout.look_indices, layout.think_indices
    (4, (8, 10), (9, 11))
    >>> layout.question_slice, layout.answer_slice
    (slice(5, 8, None), slice(12, 16, None))
    """

    multimodal_length: int
    question_length: int
    num_pairs: int
    answer_input_length: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name == "answer_input_length" else 1
            if value < least:
                raise BindError(f"{name} must be at least {least}, not {value}")

    @property
    def num_latent_tokens(self) -> int:
        """How many LOOK and THINK tokens there are in all."""
        return self.num_pairs * 2

    @property
    def question_start(self) -> int:
        """The column of the question's first token."""
        return self.multimodal_length

    @property
    def latent_start(self) -> int:
        """The column of the first LOOK token."""
        return self.question_start + self.question_length

    @property
    def answer_start(self) -> int:
        """The column of the answer's first token."""
        return self.latent_start + self.num_latent_tokens

    @property
    def sequence_length(self) -> int:
        """The number of columns, padding included."""
        return self.answer_start + self.answer_input_length

    @property
    def question_slice(self) -> slice:
        """The question's columns."""
        return slice(self.question_start, self.latent_start)

    @property
    def answer_slice(self) -> slice:
        """The answer's columns."""
        return slice(self.answer_start, self.sequence_length)

    @property
    def look_indices(self) -> tuple[int, ...]:
        """The column of each LOOK token."""
        return tuple(range(self.latent_start, self.answer_start, 2))

    @property
    def think_indices(self) -> tuple[int, ...]:
        """The column of each THINK token."""
        return tuple(range(self.latent_start + 1, self.answer_start, 2))


@untraced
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
    """The mask of the whole sequence, as bool [B, 1, L, L], True where visible.

    Of `local_visual_chain`, `final_pair_only` and `transition_conditioned`, the first that is set
    picks the bundled spec of its name. With none, it is `perceive_deliberate`.

    Args:
        layout: The lengths of the parts.
        multimodal_attention_mask: [B, multimodal_length], 0 for padding.
        question_attention_mask: [B, question_length], 0 for padding.
        answer_input_attention_mask: [B, answer_input_length], if the layout has an answer.
        multimodal_visual_mask: [B, multimodal_length], 1 for image tokens. `local_visual_chain`
            and `transition_conditioned` need it.
        question_visible_through_pair: The param `question_pairs` of `transition_conditioned`.
        disable_chain_links: Turns off the param `chain_links`, in the specs that have it.
        disable_late_visual: Turns off the param `late_visual`, likewise.

    >>> from perceive_graph import perceive
    >>> layout = perceive.PerceiveDeliberateLayout(2, 1, num_pairs=1, answer_input_length=1)
    >>> prompt, question, answer = torch.ones(1, 2), torch.ones(1, 1), torch.ones(1, 1)
    >>> mask = perceive.build_perceive_deliberate_mask(layout, prompt, question, answer)
    >>> mask[0, 0, -1].int().tolist()  # the answer sees the question, THINK and itself
    [0, 0, 1, 0, 1, 1]
    """
    size = multimodal_attention_mask.shape[0] if multimodal_attention_mask.ndim else 1
    prompt_shape = size, layout.multimodal_length
    prompt = _mask("multimodal_attention_mask", multimodal_attention_mask, prompt_shape)
    question_shape = size, layout.question_length
    question = _mask("question_attention_mask", question_attention_mask, question_shape)
    answer = np.zeros((size, 0), bool)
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

    name = _variant(local_visual_chain, final_pair_only, transition_conditioned)
    params: dict[str, int] = {}
    if name in ("perceive_deliberate", "transition_conditioned"):
        params = {"chain_links": not disable_chain_links, "late_visual": not disable_late_visual}
    if name == "transition_conditioned":
        params["question_pairs"] = math.ceil(question_visible_through_pair)
    device = multimodal_attention_mask.device
    instance = _instance(name, layout.num_pairs, **params)
    tokens = _bind(instance, prompt=prompt, question=question, answer=answer, visual=visual)
    return dense(Batch(instance, tokens, device))


@untraced
def build_perceive_deliberate_positions(
    layout: PerceiveDeliberateLayout,
    multimodal_position_ids: torch.Tensor,
    multimodal_attention_mask: torch.Tensor,
    question_attention_mask: torch.Tensor,
    answer_input_attention_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """[3, B, L]: the prompt's M-RoPE ids, and text positions that count on from them.

    Args:
        layout: The lengths of the parts.
        multimodal_position_ids: The prompt's ids, as integers [3, B, multimodal_length].
        multimodal_attention_mask: [B, multimodal_length], 0 for padding.
        question_attention_mask: [B, question_length], 0 for padding.
        answer_input_attention_mask: Required if the layout has an answer. Its values are not read.

    >>> from perceive_graph import perceive
    >>> layout = perceive.PerceiveDeliberateLayout(2, 1, num_pairs=1)
    >>> ids = torch.tensor([0, 7]).expand(3, 1, 2)
    >>> prompt, question = torch.ones(1, 2), torch.ones(1, 1)
    >>> perceive.build_perceive_deliberate_positions(layout, ids, prompt, question)[0].tolist()
    [[0, 7, 8, 9, 10]]
    """
    size = multimodal_attention_mask.shape[0]
    prompt_shape = size, layout.multimodal_length
    _require_shape("multimodal_position_ids", multimodal_position_ids, (3, *prompt_shape))
    if layout.answer_input_length and answer_input_attention_mask is None:
        raise BindError("answer_input_attention_mask is required, since the layout has an answer")
    prompt = _broadcast("multimodal_attention_mask", multimodal_attention_mask, prompt_shape)
    question_shape = size, max(1, question_attention_mask.shape[-1])
    question = _broadcast("question_attention_mask", question_attention_mask, question_shape)
    instance = _instance("perceive_base", layout.num_pairs)
    tokens = _bind(instance, prompt=prompt, question=question, answer=layout.answer_input_length)
    ids = position_ids(instance, tokens, {"prompt": multimodal_position_ids})
    return as_tensor(ids, multimodal_position_ids.device)


@untraced
def build_answer_decode_mask(
    layout: PerceiveDeliberateLayout,
    question_attention_mask: torch.Tensor,
    generated_attention_mask: torch.Tensor,
    *,
    local_visual_chain: bool = False,
    final_pair_only: bool = False,
    transition_conditioned: bool = False,
) -> torch.Tensor:
    """The row of the newest answer token, as bool [B, 1, 1, keys].

    Args:
        layout: The lengths of the parts. That of the answer is not read.
        question_attention_mask: [B, question_length], 0 for padding.
        generated_attention_mask: [B, n] for the answer so far, with the newest token last.
        local_visual_chain, final_pair_only, transition_conditioned: They pick a spec, as in
            `build_perceive_deliberate_mask`.

    >>> from perceive_graph import perceive
    >>> layout = perceive.PerceiveDeliberateLayout(2, 1, num_pairs=1)
    >>> row = perceive.build_answer_decode_mask(layout, torch.ones(1, 1), torch.ones(1, 2))
    >>> row.flatten().int().tolist()
    [0, 0, 1, 0, 1, 1, 1]
    """
    if generated_attention_mask.ndim != 2:
        shape = list(generated_attention_mask.shape)
        raise BindError(f"generated_attention_mask must have shape [B, n], not {shape}")
    size, generated = generated_attention_mask.shape
    question_shape = size, layout.question_length
    question = _mask("question_attention_mask", question_attention_mask, question_shape)
    name = _variant(local_visual_chain, final_pair_only, transition_conditioned)
    instance = _instance(name, layout.num_pairs)
    # Before any token is generated, the row is that of the first, less its own column.
    answer = _mask("generated_attention_mask", generated_attention_mask) if generated else 1
    prompt = np.ones((size, layout.multimodal_length), bool)
    tokens = _bind(instance, prompt=prompt, question=question, answer=answer, visual=prompt)
    row = dense(Batch(instance, tokens, question_attention_mask.device), queries=slice(-1, None))
    return row[..., : layout.answer_start + generated]


def _bind(instance: Instance, **inputs: Any) -> Tokens:
    return bind_side_by_side(instance, inputs, Inputs(), unfinished=False)


@lru_cache(maxsize=256)
def _instance(name: str, pairs: int, **params: int) -> Instance:
    return instantiate(_definition(name), {"pairs": int(pairs), **params})


@cache
def _definition(name: str) -> Definition:
    return read_file(bundled()[name])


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
        return np.broadcast_to(mask, shape)
    except ValueError:
        raise BindError(f"{name} must have shape {list(shape)}, not {list(mask.shape)}") from None
