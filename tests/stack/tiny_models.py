"""Any architecture of transformers in a tiny size, and whether a packed batch is right for it."""

import torch
import transformers

import datapipes_ext as dx

VOCABULARY, WINDOW = 96, 8
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions",
    32: "hidden_size n_embd d_model embed_dim embedding_size word_embed_proj_dim emb_dim dim "
    "attention_hidden_size lru_width out_hidden_size embedding_dim input_embedding_size "
    "output_embedding_size",
    64: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff "
    "d_ff d_inner hidden_dim intermediate_size_mlp dense_intermediate_size mamba_d_ssm",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank head_dim v_head_dim d_head kv_channels expert_ffn_hidden_size "
    "mamba_d_state state_size ssm_state_size linear_key_head_dim linear_value_head_dim "
    "mamba_chunk_size chunk_size hidden_size_per_layer_input moe_shared_expert_intermediate_size",
    WINDOW: "sliding_window window_size attention_window_size sliding_window_size local_attention "
    "index_topk qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads",
    2: "num_attention_heads n_head n_heads num_heads decoder_attention_heads depth "
    "encoder_attention_heads num_key_value_heads num_experts_per_tok moe_topk "
    "moe_k num_experts_per_token "
    "linear_num_key_heads linear_num_value_heads attn_layer_period",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some configs have no default for these.
_NEEDED = {"num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts"}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_OWN_SIZES = {
    "bamba": {"mamba_d_head": 16, "attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"mamba_d_head": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "qwen2_5_vl_vision": {"window_size": 112},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
}


def _tiny(config):
    """The arguments that make a config like this one tiny."""
    arguments = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            arguments[name] = {"model_type": value.model_type, **_tiny(value)}
        elif name in SIZES and (type(value) is int or (value is None and name in _NEEDED)):
            arguments[name] = SIZES[name]
        elif name.endswith("_token_id") and type(value) is int and value >= VOCABULARY:
            arguments[name] = 1
        elif name == "layer_types" and value:
            arguments[name] = (list(dict.fromkeys(value)) * 4)[:4]
    if "qk_rope_head_dim" in arguments:
        arguments.pop("head_dim", None)
    return arguments | _OWN_SIZES.get(config.model_type, {})


def build(name, auto=transformers.AutoModelForCausalLM, implementation=None, **options):
    default = transformers.AutoConfig.for_model(name)
    config = transformers.AutoConfig.for_model(name, **_tiny(default) | options)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > 30_000_000:
        raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=implementation).eval()


def documents(lengths=(13, 1, 1, 27, 5, 3, 19, 7, 2)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCABULARY, [n], generator=generator).tolist() for n in lengths]


@torch.no_grad()
def worst_error(model, join):
    """How far packed documents are from themselves alone, relative to the largest logit.

    This converts the model to float32, so that a form that was found in a coarser dtype is judged
    as strictly as any.
    """
    model, texts = model.float(), documents()
    alone = [model(input_ids=torch.tensor([ids]), use_cache=False).logits[0] for ids in texts]
    rows = dx.PackedBatch({"input_ids": dx.pack_nested([texts[:5], texts[5:]])}, 56)
    errors = []
    cases = [(texts, [alone]), (rows, [alone[:5], alone[5:]])]
    for batch, parts in cases[: 1 if join._form.needs_one_row else 2]:
        inputs = dx.to_device(join(batch), "cpu", torch.float32)
        inputs.pop("labels", None)
        for found, row in zip(model(**inputs).logits, parts, strict=True):
            expected = torch.cat(row)
            scale = expected[expected.abs() < 1e6].abs().max()
            errors.append((found[: len(expected)] - expected).nan_to_num(1e9).abs().max() / scale)
    return max(errors).item()
