"""Small configs of each family, which together use every switch that kiln reads."""

import copy

from transformers import (
    Gemma3TextConfig,
    Gemma4TextConfig,
    Gemma4UnifiedTextConfig,
    GptOssConfig,
    GraniteConfig,
    GraniteMoeConfig,
    LlamaConfig,
    MistralConfig,
    Olmo3Config,
    Phi3Config,
    Qwen2Config,
    Qwen3_5MoeTextConfig,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3MoeConfig,
    SmolLM3Config,
)


def sizes(heads, kv_heads, channels, mlp, layers=2):
    return {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": channels,
        "intermediate_size": mlp,
        "vocab_size": 331,
        "max_position_embeddings": 128,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def rope(kind, **more):
    return {"rope_type": kind, "rope_theta": 500.0, **more}


LLAMA3 = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=32, beta_fast=4)
LONG_ROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1 + pair / 8 for pair in range(24)],
    long_factor=[2.0 + pair for pair in range(24)],
)

LOCAL, GLOBAL = "sliding_attention", "full_attention"
CONFIGS = {
    "llama": LlamaConfig(**sizes(3, 1, 192, 256), tie_word_embeddings=True, rope_parameters=LLAMA3),
    "llama-biases": LlamaConfig(
        **sizes(6, 6, 60, 70),
        attention_bias=True,
        mlp_bias=True,
        rms_norm_eps=1e-3,
        rope_parameters=rope("linear", factor=3.0),
    ),
    "mistral": MistralConfig(**sizes(4, 2, 128, 192), sliding_window=19),
    "qwen2": Qwen2Config(
        **sizes(7, 1, 112, 160),
        use_sliding_window=True,
        sliding_window=11,
        max_window_layers=1,
        rope_parameters=YARN,
    ),
    "qwen3": Qwen3Config(**sizes(2, 1, 128, 192), head_dim=128),
    "smollm3": SmolLM3Config(**sizes(2, 1, 128, 96, layers=4), rope_parameters=rope("default")),
    "granite": GraniteConfig(
        **sizes(4, 2, 128, 192),
        embedding_multiplier=3.0,
        residual_multiplier=0.22,
        attention_multiplier=0.3,
        logits_scaling=1.7,
        tie_word_embeddings=True,
    ),
    "phi3": Phi3Config(
        **sizes(2, 1, 128, 192) | {"max_position_embeddings": 512},
        original_max_position_embeddings=128,
        sliding_window=23,
        rope_parameters=LONG_ROPE,
    ),
    "olmo3": Olmo3Config(
        **sizes(2, 1, 128, 96, layers=4),
        sliding_window=13,
        rope_parameters={"full_attention": YARN, "sliding_attention": rope("default")},
    ),
    "qwen3_5": Qwen3_5TextConfig(
        **sizes(2, 1, 128, 96),
        layer_types=["linear_attention", GLOBAL],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        rope_parameters=rope("default", partial_rotary_factor=0.25, mrope_section=[11, 11, 10]),
    ),
    "gemma3": Gemma3TextConfig(
        **sizes(2, 1, 128, 96),
        sliding_window=13,
        layer_types=[LOCAL, GLOBAL],
        rope_parameters={
            GLOBAL: rope("linear", factor=8.0),
            LOCAL: rope("default", rope_theta=90.0),
        },
    ),
    "gemma4": Gemma4TextConfig(
        **sizes(2, 1, 128, 64, layers=5),
        sliding_window=13,
        layer_types=[LOCAL, GLOBAL, LOCAL, GLOBAL, GLOBAL],
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=331,
        hidden_size_per_layer_input=64,
        final_logit_softcapping=3.0,
    ),
    "gemma4_unified": Gemma4UnifiedTextConfig(
        **sizes(4, 2, 128, 96),
        head_dim=64,
        global_head_dim=128,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        sliding_window=13,
    ),
}
MIXTURES = {
    "qwen3_moe": Qwen3MoeConfig(
        **sizes(2, 1, 128, 96),
        num_experts=8,
        num_experts_per_tok=3,
        moe_intermediate_size=64,
        mlp_only_layers=[0],
    ),
    "qwen3_5_moe": Qwen3_5MoeTextConfig(
        **sizes(2, 1, 128, 96),
        head_dim=64,
        layer_types=[GLOBAL, GLOBAL],
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=32,
        rope_parameters=CONFIGS["qwen3_5"].rope_parameters | {"mrope_section": [3, 3, 2]},
    ),
    "granitemoe": GraniteMoeConfig(
        **sizes(4, 2, 128, 48),
        num_local_experts=6,
        embedding_multiplier=3.0,
        residual_multiplier=0.22,
        attention_multiplier=0.3,
        logits_scaling=1.7,
        tie_word_embeddings=True,
    ),
    # With as many channels as an expert has, a transposed `down_proj` would have the right shape.
    "gpt_oss": GptOssConfig(
        **sizes(8, 2, 64, 64),
        num_local_experts=8,
        sliding_window=13,
        swiglu_limit=0.5,
        rope_parameters=YARN | {"truncate": False},
    ),
    "gemma4-moe": Gemma4TextConfig(
        **sizes(2, 1, 128, 64),
        head_dim=64,
        global_head_dim=128,
        sliding_window=13,
        layer_types=[LOCAL, GLOBAL],
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=32,
    ),
}
CONFIGS |= MIXTURES


def without_kinks(config):
    """For several steps in fp32: gpt-oss gets its real limit, which no value here reaches.

    The gradient jumps at the limit. In ten steps, millions of values pass the tests' low one, some
    within a few roundoffs of it, and then the order of a sum decides on which side they fall.
    """
    config = copy.deepcopy(config)
    if hasattr(config, "swiglu_limit"):
        config.swiglu_limit = 7.0
    return config
