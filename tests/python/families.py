"""Small configs of each family, which together use every switch that kiln reads."""

from transformers import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config


def sizes(heads, kv_heads, channels, mlp):
    return {
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": channels,
        "intermediate_size": mlp,
        "vocab_size": 331,
        "max_position_embeddings": 128,
        "bos_token_id": None,
        "eos_token_id": None,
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
}
