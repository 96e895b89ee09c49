"""Turns a call into one on the tree of its documents' common prefixes, where that is exact."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.untraced import untraced
from perceive_graph.models.arrangement import Arrangement, is_of_pictures, is_per_token
from perceive_graph.models.call import Call, current
from perceive_graph.models.conventions import Conventions, rope_threshold
from perceive_graph.models.picture_numbers import PICTURE_INPUTS, picture_numbers
from perceive_graph.models.prefix_tree import PrefixTree, on_tree, prefix_tree

LEAST_SAVING = 0.03  # of the tokens; a smaller share does not repay moving them
LEAST_HEAD_SAVING = 1 / 3  # of the output layer's rows, whose logits must then be copied
# A decoder may be handed these, but its layers do not read them.
_UNREAD = {"attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"}
_UNREAD |= {"labels", "shift_labels", "num_items_in_batch", "logits_to_keep"}


@untraced
def share_prefixes(
    model: Any,
    conventions: Conventions,
    given: dict[str, Any],
    call: Call,
    decoder: Any,
    inputs: dict[str, Any],
) -> None:
    """Changes the call in place, or leaves it as it is.

    `given` is what the caller gave to `model`, and `inputs` what has come down to its `decoder`.
    """
    shape, tokens = call.batch.shape, call.batch.tokens
    origins = _origins(model, given)
    if origins is None or not tokens.valid.any() or _reads_whole_rows(decoder, given):
        return
    own = np.arange(tokens.valid.size).reshape(shape)
    arrangement = call.arrangement or Arrangement(shape, own, own)
    per_token = {
        name: value
        for name, value in (inputs | origins).items()
        if isinstance(value, Tensor) and name not in _UNREAD and not is_of_pictures(name)
    }
    if not all(is_per_token(name, value, arrangement.shape) for name, value in per_token.items()):
        return  # it may speak of each item
    if call.arrangement is not None:
        per_token = arrangement.inputs(per_token)
    positions = call.positions.flatten(-2)
    row = Batch(call.batch.instance, tokens.end_to_end, call.batch.device)
    ids = np.atleast_2d(positions.numpy(force=True))
    ropes = map(decoder.get_submodule, conventions.adaptive_ropes)
    features = [*ids, *(_frequency_class(rope, row, ids.max(axis=0)) for rope in ropes)]
    tree = _tree_of(row, features, [each.flatten(0, 1) for each in per_token.values()])
    if tree.saving < LEAST_SAVING:
        return

    columns = tree.columns[None, tree.token_of]
    node_at = np.full(own.size + 1, -1)  # the spare last entry answers for -1
    node_at[tree.columns] = tree.node_of
    result = node_at[arrangement.result]
    call.arrangement = Arrangement(arrangement.shape, arrangement.source.take(columns), result)
    call.batch, call.columns, call.positions = row, columns, positions[..., columns]
    attend, view_of = call.attend, cache(partial(on_tree, tree=tree))
    call.attend = lambda q, k, v, view, **options: attend(q, k, v, view_of(view), **options)
    if (head := model.get_output_embeddings()) is not None:
        _share_head(call, head, result[:, _kept_columns(given)])


def _origins(model: Any, given: dict[str, Any]) -> dict[str, Tensor] | None:
    """What each token's embedding is computed from, or None if that cannot be told.

    Only the first of the tokens that share a node gets a gradient. That comes to the same for the
    weights if all are computed alike, but not for an input that takes a gradient itself.
    """
    leaves = ((name, leaf) for name, value in given.items() for leaf in tree_leaves(value))
    tensors = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Tensor)]
    if torch.is_grad_enabled() and any(each.requires_grad for _, each in tensors):
        return None
    media = {name for name, each in tensors if each.is_floating_point() and each.ndim > 1}
    if media - {"inputs_embeds", *PICTURE_INPUTS}:
        return None
    if "input_ids" not in given:
        return None if given.keys() & PICTURE_INPUTS else {}
    pictures = picture_numbers(model.config, given)
    return None if pictures is None else {"given_ids": given["input_ids"], "pictures": pictures}


def _reads_whole_rows(decoder: nn.Module, given: dict[str, Any]) -> bool:
    """Attention weights have a column for each of a row's, and a pooler takes a row's first."""
    return bool(given.get("output_attentions")) or getattr(decoder, "pooler", None) is not None


def _frequency_class(rope: Any, row: Batch, ids: Array) -> Array:
    """For each column, a number on which documents agree if this RoPE turns them alike."""
    valid, document = row.tokens.valid[0], row.tokens.document[0]
    lengths, last_ids = np.zeros((2, document.max() + 1), np.int64)
    np.maximum.at(lengths, document[valid], ids[valid] + 1)
    is_last = np.diff(document[valid], append=-1) != 0
    last_ids[document[valid][is_last]] = ids[valid][is_last]
    threshold = rope_threshold(rope)
    switch = rope.config.rope_parameters.get("original_max_position_embeddings")
    if rope.rope_type == "longrope" and switch == threshold:
        classes = lengths.clip(threshold, threshold + 1)  # it has only two sets of frequencies
    else:
        classes = lengths.clip(min=threshold)
    # On the tree, a document's length is read off the tokens after its fork.
    hides_length = (lengths > threshold) & (last_ids + 1 != lengths)
    return np.asarray(np.where(hides_length, -1 - np.arange(len(lengths)), classes)[document])


def _tree_of(row: Batch, features: list[Array], values: list[Tensor]) -> PrefixTree:
    """`values` are [columns, ...]. Wide ones stay on their device, and only confirm the tree."""
    values = [each.detach().reshape(len(each), -1) for each in values]
    firsts = [each[:, 0].cpu().double().view(torch.int64).numpy() for each in values]
    tree = prefix_tree(row, [*features, *firsts])
    if tree.saving < LEAST_SAVING:
        return tree
    runs_as = np.arange(row.shape[1])
    runs_as[tree.columns] = tree.columns[tree.token_of][tree.node_of]
    differs = np.zeros(len(runs_as), bool)
    for each in values:
        differs |= (each != each[runs_as]).any(dim=1).numpy(force=True)
    if not differs.any():
        return tree
    apart = np.where(differs, np.arange(len(differs)), -1)
    return prefix_tree(row, [*features, *firsts, apart])


def _kept_columns(given: dict[str, Any]) -> slice | Array:
    kept = given.get("logits_to_keep", 0)
    return kept.numpy(force=True) if isinstance(kept, Tensor) else slice(-kept, None)


def _share_head(call: Call, head: nn.Module, nodes: Array) -> None:
    """Until the call ends, the output layer runs once for each of these [B, n] nodes."""
    _, firsts, places = np.unique(nodes.ravel(), return_index=True, return_inverse=True)
    if len(firsts) > (1 - LEAST_HEAD_SAVING) * nodes.size:
        return
    is_narrowed = False

    @untraced
    def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        nonlocal is_narrowed
        if current.get() is not call or len(args) != 1 or args[0].shape[:-1] != nodes.shape:
            return None
        rows = args[0].flatten(0, 1)
        distinct = rows[firsts]
        # Something on the way, such as dropout, may have told the copies apart.
        is_narrowed = distinct.detach()[places].equal(rows)
        return (distinct[None],) if is_narrowed else None

    @untraced
    def widen(_: nn.Module, args: Any, logits: Tensor) -> Tensor | None:
        nonlocal is_narrowed
        if current.get() is not call or not is_narrowed:
            return None
        is_narrowed = False
        index = torch.from_numpy(places).to(logits.device)
        return logits.squeeze(0).index_select(0, index).view(*nodes.shape, -1)

    call.hooks.enter_context(head.register_forward_pre_hook(narrow))
    call.hooks.enter_context(head.register_forward_hook(widen))
