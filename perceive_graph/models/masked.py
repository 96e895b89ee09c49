"""A Hugging Face model that runs under a spec."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.label_tokens import TokenIds
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import adapters, loading, saving  # noqa: F401 (adapters sets a hook)
from perceive_graph.models.call import call_for
from perceive_graph.models.decoding import Decoding
from perceive_graph.models.gates import run_call
from perceive_graph.models.generation import generate
from perceive_graph.models.inputs import Read
from perceive_graph.models.loss import aligned_loss, next_token_loss, require_plain_shift
from perceive_graph.models.masking import predicting_rows
from perceive_graph.models.steps.feeding import require_taken
from perceive_graph.models.steps.run import CachedRun
from perceive_graph.models.wrapper import ModelWrapper
from perceive_graph.runtime.cache.cache import KeyCache


class MaskedModel(ModelWrapper):
    """A transformers model whose layers hold a spec. It shares the weights of the one passed in.

    Args:
        model: A transformers model, perhaps inside peft's wrapper. If it is a `MaskedModel`, its
            latents are shared too, and its labelling is kept unless you give another.
        spec: What its decoder's layers may see.
        latents: The segments whose embeddings are learned. Where the layout leaves their length
            open, a mapping from each to its length.
        backend: The attention path, as in `attend`.
        markers: The options of `label_tokens`, by which it labels ids that come with no batch.
        processor: In place of those, a tokenizer or processor with a chat template.
        roles: For a chat's role, its segment, where the two differ in name.
        share_prefixes: Whether to run the prefixes that rows have in common once, where that
            changes no result.

    >>> model = MaskedModel(llm, pg.load("gist"), {"gist": 2})
    >>> model(**model.collate(prompt=[[1, 2]], output=[[3]])).loss.backward()
    >>> model.latents["gist"].grad.shape
    torch.Size([1, 2, 64])
    """

    config_class = saving.SavedConfig

    def collate(self, rows: Sequence[Any] | None = None, /, **segments: Any) -> dict[str, Any]:
        """The keywords of `forward`, from a row per item, or a batch of token ids per segment.

        Latent segments are filled in. The labels are the tokens of `generated` segments.

        Args:
            rows: For each item, a dict by segment or a list of `(segment, ids)` pairs. With
                `processor=`, text may stand for ids, and a row may be a chat's `messages`.
            **segments: In place of `rows`: each segment's ids for all items, and tags and attrs.
                With chats: options of the template, such as `add_generation_prompt`.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> model.collate([{"prefix": [1, 2], "suffix": [3]}])["labels"].tolist()
        [[-100, -100, 3]]
        """
        return self.masking.labelling.collate(rows, segments)

    def forward(
        self,
        input_ids: Tensor | None = None,
        batch: Batch | None = None,
        labels: Tensor | None = None,
        **inputs: Any,
    ) -> Any:
        """The model's output under the batch's mask.

        Args:
            input_ids: [B, L] token ids.
            batch: From `collate`, `bind` or `bind_tokens`, of the same shape. With none, the model
                labels the ids, and takes padding and documents from `attention_mask` and
                `position_ids`.
            labels: They line up with `input_ids`, with -100 where there is none.
            **inputs: They go to the model, as `pixel_values` does.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> model(torch.tensor([[1, 2, 3]]), model.spec.bind(prefix=2, suffix=1)).logits.shape
        torch.Size([1, 3, 16])
        """
        if call_for(self.masking) is not None:  # `run` has made the call already
            return self.model(input_ids=input_ids, **inputs)
        wants_tuple = inputs.pop("return_dict", None) is False
        total = inputs.pop("num_items_in_batch", None)
        read = self.read(inputs | {"input_ids": input_ids, "batch": batch})
        outputs = self._outputs(read, labels, total, aligns=batch is None)
        return outputs.to_tuple() if wants_tuple else outputs

    def _outputs(self, read: Read, labels: Tensor | None, total: Any, aligns: bool) -> Any:
        call, inputs = self.masking.open(self.base, read, aligns)

        def run(labels: Tensor | None, **options: Any) -> Any:
            if labels is not None:
                options["labels"] = labels.to(call.positions.device)
            return run_call(self.model, call, inputs | options | {"return_dict": True})

        if "shift_labels" in inputs:  # the caller has paired them with rows
            return run(inputs["shift_labels"], num_items_in_batch=total)
        if not self.masking.predicts_next:
            if labels is None:
                return run(None)
            return aligned_loss(run, labels, inputs["attention_mask"], total)
        if labels is None and total is None:
            return run(None)
        if total is not None and not self.spec.definition.generated and total == 0:
            raise BindError(
                "no token of this step has a label: `collate` labels the `generated` segments, and "
                "the spec has none, so set the labels yourself"
            )
        rows = predicting_rows(read)
        if aligns:
            rows = np.where(rows >= 0, np.arange(rows.shape[1]) - 1, -1)
        if labels is None:
            require_plain_shift(rows)
            return run(None)
        return next_token_loss(run, labels, rows, inputs.get("logits_to_keep", 0), total)

    def generate(
        self,
        inputs: Tensor | None = None,
        batch: Batch | None = None,
        *,
        segment: str | None = None,
        starts_after: TokenIds | None = None,
        drop_dead: bool = True,
        **options: Any,
    ) -> Any:
        """As transformers' `generate`: the caller's ids and then the new tokens.

        Args:
            inputs: [B, L] token ids of the sequence so far. They may also come as `input_ids`.
            batch: Their batch, as `collate` gives it. With none, the model labels the ids.
            segment: Where the new tokens go; by default the next generated segment.
            starts_after: For a segment, the tokens that lead into it. Latents on the way are run,
                but not returned.
            drop_dead: Whether the cache drops the keys that no later token can see.
            **options: Those of transformers' `generate`, and the model's further inputs.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> model.generate(**model.collate(prefix=[[1, 2]]), max_new_tokens=1).shape
        torch.Size([1, 3])
        """
        if inputs is not None:
            if options.get("input_ids") is not None:
                raise BindError("give the ids as 'inputs' or as 'input_ids', not as both")
            options["input_ids"] = inputs
        return generate(self, batch, segment, starts_after or {}, drop_dead, options)

    def start(
        self,
        input_ids: Tensor | None = None,
        batch: Batch | None = None,
        *,
        segment: str | None = None,
        drop_dead: bool = True,
        gradients: bool = False,
        **inputs: Any,
    ) -> Decoding:
        """Runs the prefill, for a decoding loop of your own.

        Args:
            input_ids, batch, segment, drop_dead: As in `generate`.
            gradients: Whether gradients flow through all steps, to train through the loop.
            **inputs: They go to the model, as `pixel_values` does. `output_hidden_states` and
                `output_attentions` hold for all steps.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> model.start(**model.collate(prefix=[[1, 2]])).segments
        ['suffix']
        """
        require_taken(self, inputs)
        batch, inputs = self.checked(batch, inputs | {"input_ids": input_ids, "use_cache": None})
        return Decoding(CachedRun(self, batch, inputs, segment, KeyCache(drop_dead, gradients)))

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        max_shard_size: int | str = "50GB",
        **options: Any,
    ) -> None:
        """Saves the weights with the spec, the latents, the labelling and any adapters.

        Args:
            save_directory: The folder, which is made if need be.
            is_main_process: Whether this rank writes. All ranks of a sharded model must call it.
            state_dict: In place of the model's own, as the Trainer gathers it.
            max_shard_size: The size at which the weights are split into files.
            **options: Further options of transformers, of which none may be set.

        >>> MaskedModel(llm, pg.load("prefix_lm")).save_pretrained("saved")
        """
        options.pop("safe_serialization", None)
        if names := [name for name, value in options.items() if value]:
            raise BindError(f"'{names[0]}' cannot be used in saving a model under a spec")
        saving.save(self, Path(save_directory), state_dict, is_main_process, max_shard_size)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, path: str | Path, spec: Spec | None = None, *, architecture: Any = None, **options: Any
    ) -> Any:
        """The model as it was saved. If peft's wrapper stood around it, it does so again.

        Args:
            path: A folder, or a name on the hub.
            spec: For a plain model, or in place of the saved one.
            architecture: The model's class, if it is none of transformers' own.
            **options: Those of `MaskedModel`, and those of transformers' `from_pretrained`.

        >>> MaskedModel(llm, pg.load("prefix_lm")).save_pretrained("saved")
        >>> MaskedModel.from_pretrained("saved").spec.segments
        ('prefix', 'suffix')
        """
        return loading.load(cls, path, spec, architecture, options)

    def attached(self) -> AbstractContextManager[Any]:
        """Does nothing: the layers hold the spec at all times, also when they are recomputed.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> with model.attached():
        ...     model(**model.collate(prefix=[[1, 2]], suffix=[[3]])).loss.backward()
        """
        return nullcontext()


transformers.AutoConfig.register(saving.SECTION, saving.SavedConfig, exist_ok=True)
for _auto in "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMaskedLM":
    getattr(transformers, _auto).register(saving.SavedConfig, MaskedModel, exist_ok=True)
