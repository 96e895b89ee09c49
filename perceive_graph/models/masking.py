"""What it takes to run a model under a spec, and how a call's keywords become a `Call`."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.untraced import untraced
from perceive_graph.models.arrangement import Arrangement, flat
from perceive_graph.models.call import Attend, Call
from perceive_graph.models.conventions import Conventions
from perceive_graph.models.fitness import require_fit_adapters
from perceive_graph.models.inputs import Read, read_inputs
from perceive_graph.models.labelling import Labelling
from perceive_graph.models.labels import predictors
from perceive_graph.models.latents import Latents
from perceive_graph.models.numbering import numbering
from perceive_graph.models.sharing import share_prefixes
from perceive_graph.runtime.attention import attend
from perceive_graph.runtime.weights import attend_with_weights


@dataclass(eq=False)
class Masking:
    """All gates of one model hold the same one."""

    spec: Spec
    labelling: Labelling
    latents: Latents
    backend: str
    conventions: Conventions
    predicts_next: bool  # False for masked LMs, classifiers and bare backbones
    share_prefixes: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Masking":
        """Only the latents change, so a copy shares the rest."""
        copied = memo[id(self)] = copy.copy(self)
        copied.latents = copy.deepcopy(self.latents, memo)
        return copied

    @untraced
    def read(self, model: Any, given: dict[str, Any]) -> Read:
        require_fit_adapters(model)  # they may have been added since the last call
        device = next(model.get_input_embeddings().parameters()).device
        first = self.conventions.first_position
        read = read_inputs(self.spec, self.labelling, first, device, given)
        pad = getattr(model.config.get_text_config(), "pad_token_id", None)
        if not self.predicts_next and pad is not None and "input_ids" in read.inputs:
            # A classifier finds its last token by the ids, whatever the attention mask says.
            ids = read.inputs["input_ids"].where(read.inputs["attention_mask"], pad)
            if read.source is None:
                ids = ids.masked_fill(self.latents.where(read.batch).to(ids.device), int(pad == 0))
            read.inputs["input_ids"] = ids
        return read

    @untraced
    def open(self, model: Any, read: Read, aligns: bool) -> tuple[Call, dict[str, Any]]:
        """The call, and the keywords for `model`.

        If it `aligns`, the caller's column t gets the output that predicts token t + 1.
        """
        arrangement = arrangement_of(read, aligns and self.predicts_next)
        arranged = in_batch_shape(read)
        valid = read.inputs["attention_mask"]
        ids = numbering(model, read.batch, arranged).ids(read.batch)
        positions = torch.tensor(ids, device=valid.device)
        in_layer: Attend = partial(attend, backend=self.backend)
        if read.inputs.get("output_attentions"):
            in_layer = attend_with_weights
        call = Call(self, read.batch, positions, in_layer, arrangement=arrangement)
        if self.share_prefixes:
            call.rearrange = partial(share_prefixes, model, self.conventions, read.inputs)
        # The decoder takes the call's ids. With none here, some models would work out their own.
        return call, read.inputs | {"position_ids": valid.cumsum(dim=1) - valid.long()}


def in_batch_shape(read: Read) -> dict[str, Any]:
    """The inputs with a column for each of the batch's, so with the latents that were put in."""
    if read.source is None:
        return read.inputs
    valid = read.inputs["attention_mask"]
    inputs = Arrangement(valid.shape, flat(read.source, valid.shape[1]), None).inputs(read.inputs)
    return inputs | {"attention_mask": read.batch.valid.to(valid.device)}


def own_columns(read: Read) -> Array:
    """For each of the caller's tokens its column in the batch, or -1 if it has none."""
    shape = read.inputs["attention_mask"].shape
    if read.source is None:
        return np.broadcast_to(np.arange(shape[1]), shape)
    columns = np.full(shape, -1)
    items, at = (read.source >= 0).nonzero()
    columns[items, read.source[items, at]] = at
    return columns


@untraced
def predicting_rows(read: Read) -> Array:
    """For each of the caller's tokens, the column in the batch that predicts it, or -1."""
    own = own_columns(read)
    return np.where(own >= 0, np.take_along_axis(predictors(read.batch), own, axis=1), -1)


def arrangement_of(read: Read, aligns: bool) -> Arrangement | None:
    own, length = own_columns(read), read.batch.shape[1]
    result = own.copy()
    if aligns:
        ahead = predicting_rows(read)[:, 1:]
        result[:, :-1] = np.where(ahead >= 0, ahead, own[:, :-1])
    if aligns and read.source is not None:
        # After the caller's last token come the latents that lead up to generation.
        last = length - 1 - read.batch.tokens.valid[:, ::-1].argmax(axis=1)
        result[np.arange(len(own)), own.argmax(axis=1)] = last
    if read.source is None and (result == own).all():
        return None
    source = own if read.source is None else read.source
    return Arrangement(own.shape, flat(source, own.shape[1]), flat(result, length))
