"""Builds any architecture of transformers at a tiny size, with random weights."""

import copy
import inspect

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

FAMILIES = {
    "causal LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked LM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
VOCABULARY, ORDINARY, WINDOW = 128, range(10, 60), 4
MOST_PARAMETERS = 130_000_000

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size org_vocab_size",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        out_hidden_size projection_dim text_hidden_size vision_hidden_size mm_hidden_size
        intermediate_size d_ff ffn_dim n_inner hidden_dim ffn_hidden_size decoder_ffn_dim
        encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size mlp_dim
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size
        dense_intermediate_size projector_hidden_size output_hidden_size
        input_embedding_size output_embedding_size""",
    16: """head_dim d_kv global_head_dim swa_head_dim v_head_dim swa_v_head_dim qk_head_dim
        kv_channels kv_lora_rank q_lora_rank index_head_dim attention_head_dim
        mamba_d_head d_head""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_local_experts num_experts n_routed_experts mamba_n_heads moe_num_experts
        zero_expert_num""",
    2: """num_attention_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads num_key_value_heads num_kv_heads num_global_key_value_heads
        swa_num_attention_heads swa_num_key_value_heads num_experts_per_tok moe_k moe_topk depth
        top_k_experts""",
    1: "n_shared_experts n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
NEEDED = [
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "vocab_size",
]
WINDOWS = "floor_scale", "sliding_window", "attention_chunk_size", "local_attention", "window_size"


def shrunk(values, small_windows, special, is_text=True):
    """A config's dictionary at a tiny size. `special` renumbers the special tokens."""
    layers = values.get("num_hidden_layers") or values.get("n_layer")
    tiny = {}
    for name, value in values.items():
        if name == "per_layer_config":
            continue  # the config works it out again
        if value is None and name in NEEDED:
            value = SIZES[name]
        elif isinstance(value, dict) and name != "id2label":
            value = shrunk(value, small_windows, special, is_text and "vision" not in str(name))
        elif not isinstance(name, str) or isinstance(value, bool):
            pass
        elif name in SIZES and isinstance(value, int) and value > 0:
            value = min(value, SIZES[name]) if "layers" in name else SIZES[name]
        elif name in WINDOWS and small_windows and is_text:
            value = WINDOW
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int) and value > 9:
            value = special.setdefault(value, VOCABULARY - 1 - len(special))
        elif name in ("initializer_range", "init_std"):
            value = 0.2
        elif isinstance(value, list) and layers and len(value) == layers > 4:
            kinds = list(dict.fromkeys(map(repr, value)))
            firsts = [value[list(map(repr, value)).index(kind)] for kind in kinds[:4]]
            value = [firsts[number % len(firsts)] for number in range(4)]
        elif name in SIZES and isinstance(value, list):
            value = [SIZES[name]] * len(value)
        tiny[name] = value
    if "mrope_section" in tiny:
        half = int(8 * tiny.get("partial_rotary_factor", 1))
        tiny["mrope_section"] = [half - 2 * (half // 3), half // 3, half // 3]
    if small_windows and "use_sliding_window" in tiny:
        tiny |= {"use_sliding_window": True, "max_window_layers": 2, "layer_types": None}
    if tiny.get("num_kv_shared_layers") is not None and tiny.get("layer_types"):
        tiny |= {"num_kv_shared_layers": 2, "global_head_dim": 16}
    if "qk_rope_head_dim" in tiny and "head_dim" in tiny:
        tiny["head_dim"] = 8
    return tiny


def has_window(values):
    return any(
        name in WINDOWS
        or (isinstance(value, dict) and "vision" not in str(name) and has_window(value))
        for name, value in values.items()
    )


def build(family, kind, small_windows=False):
    """The model, or None if small windows are asked for and it has none. It may raise anything."""
    name = FAMILIES[family][kind]
    architecture = getattr(hf, name if isinstance(name, str) else name[0])
    config_class = architecture.config_class
    values = config_class().to_dict()
    if small_windows and not has_window(values):
        return None
    values = shrunk(values, small_windows, {})
    if family == "causal LM" and "is_decoder" in values:
        values["is_decoder"] = True
    if family == "causal LM" and "is_encoder_decoder" in values:
        values["is_encoder_decoder"] = False
    if "default_language" in values:
        values["default_language"] = values["languages"][0]
    config = config_class.from_dict(values, attn_implementation="eager")
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None)
    if family == "image-text" and isinstance(rope, dict) and "rope_type" in rope:
        half = int(8 * rope.get("partial_rotary_factor", 1))
        if "get_rope_index" in inspect.getsource(inspect.getmodule(architecture)):
            rope["mrope_section"] = [half - 2 * (half // 3), half // 3, half // 3]
    with torch.device("meta"):
        size = architecture(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    return architecture(config).float().eval()
