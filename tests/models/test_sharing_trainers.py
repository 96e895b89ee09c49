"""TRL's stock trainers take the same step with shared prefixes as without, on fewer rows."""

import pytest
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import PreTrainedTokenizerFast

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.tiny import VOCABULARY, tiny

# Each word is a token's id. Under LOOK/THINK, 2 opens the question and 3 ends it.
PROMPTS = ["9 8 7 6 5 4 9 8 7 6 2 11 12 3", "14 15 16 17 18 19 20 2 13 3"]
MARKERS = {"starts_at": {"question": 2}, "starts_after": {"answer": 3}}


def tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def dpo(model, **settings):
    pairs = {"prompt": PROMPTS, "chosen": [" 21 22", " 23"], "rejected": [" 24", " 23 25 26"]}
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig(
            per_device_train_batch_size=2, precompute_ref_log_probs=True, **settings
        ),
        train_dataset=Dataset.from_dict(pairs),
        processing_class=tokenizer(),
    )


def grpo(model, **settings):
    settings |= {"num_generations": 3, "max_completion_length": 3}
    return trl.GRPOTrainer(
        model,
        reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        args=trl.GRPOConfig(
            per_device_train_batch_size=6,
            generation_kwargs={"suppress_tokens": [0, 2, 3]},
            **settings,
        ),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer(),
    )


@pytest.mark.parametrize("trainer", [dpo, grpo])
@pytest.mark.parametrize("has_latents", [False, True])
def test_a_step_changes_the_weights_alike(trainer, has_latents, tmp_path):
    def step(share_prefixes):
        if has_latents:
            under = pg.load("perceive_deliberate", pairs=2), ["look", "think"]
            model = MaskedModel(tiny("llama"), *under, markers=MARKERS)
        else:
            model = MaskedModel(tiny("llama"), pg.load("causal"))
        model.share_prefixes, rows = share_prefixes, []
        before = {name: each.clone() for name, each in model.state_dict().items()}
        mlp = model.get_decoder().layers[0].mlp
        mlp.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[:2].numel()))
        settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "save_strategy": "no"}
        trainer(model, output_dir=tmp_path, use_cpu=True, bf16=False, **settings).train()
        return {name: each - before[name] for name, each in model.state_dict().items()}, rows[-1]

    (expected, all_rows), (found, rows) = step(False), step(True)
    assert max(change.abs().max() for change in expected.values()) > 0.01
    assert_close(found, expected, atol=1e-5, rtol=1e-3)
    assert rows < 0.65 * all_rows
