"""llama.cpp makes of kiln's GGUF files what Transformers and kiln make of their sources."""

import copy
import json
import random
import subprocess
import unicodedata

import chats
import llama_cpp
import oracle
import pytest
import torch
from families import CONFIGS, YARN, rope, sizes
from safetensors.torch import load_file, save_file
from tokenizer_families import random_text, write_family
from tokenizers import Tokenizer
from transformers import GPT2Config, LlamaConfig, Olmo3Config, Qwen2Config

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = "arch=llama,layers=1,heads=2,channels=64,context=64,mlp=64"
USUAL_YARN = rope("yarn", factor=4.0, original_max_position_embeddings=32)


def changed(name, **fields):
    return type(CONFIGS[name]).from_dict(CONFIGS[name].to_dict() | fields)


MODELS = {
    "gpt2": GPT2Config(n_layer=2, n_head=2, n_embd=64, n_positions=128, vocab_size=331),
    # With 9 heads on 3, a permutation of K by the wrong number of heads can go unnoticed.
    "8-on-2": LlamaConfig(**sizes(8, 2, 128, 96)),
    "9-on-3": LlamaConfig(**sizes(9, 3, 144, 96)),
    "qwen2": Qwen2Config(**sizes(7, 1, 112, 160), rope_parameters=USUAL_YARN),
    "olmo3": Olmo3Config(
        **sizes(2, 1, 128, 96, layers=4),
        sliding_window=13,
        rope_parameters={"full_attention": USUAL_YARN, "sliding_attention": rope("default")},
    ),
    "qwen3_moe": changed("qwen3_moe", mlp_only_layers=[], norm_topk_prob=True),
    "qwen3_5_moe": changed("qwen3_5_moe", layer_types=["linear_attention", "full_attention"]),
    "gpt_oss": changed("gpt_oss", swiglu_limit=7.0, rope_parameters=USUAL_YARN),
}
MODELS = CONFIGS | MODELS


def export(kiln, model, folder, *flags, **options):
    out = folder / "model.gguf"
    return kiln.run(
        "convert", "--model", model, "--to", "gguf", "--out", out, *flags, **options
    ), out


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_transformers_probabilities(kiln, name, tmp_path):
    model = oracle.random_model(MODELS[name])
    model.save_pretrained(tmp_path / "model")
    done, out = export(kiln, tmp_path / "model", tmp_path, "--dtype", "f32", "--tokenizer", "bytes")
    assert ("the window's 19 tokens" in done.stderr) == (name == "mistral")
    with llama_cpp.serving(out) as server:
        # GGML takes GELU from a table in fp16. A wrong layout errs by about 1.
        limit = 2**-10 if name.startswith(("gpt2", "gemma")) else 2**-14
        assert llama_cpp.next_token_error(server, model, list(b"A kiln is an oven")) < limit


def test_the_published_gpt_oss_gets_llama_cpps_ramp_with_a_notice(kiln, tmp_path):
    config = changed("gpt_oss", swiglu_limit=7.0, rope_parameters=USUAL_YARN | {"truncate": False})
    oracle.random_model(config).save_pretrained(tmp_path / "model")
    done, _ = export(kiln, tmp_path / "model", tmp_path, "--dtype", "f32", "--tokenizer", "bytes")
    assert "rounds the ends of YaRN's ramp" in done.stderr
    how = ["--dtype", "f32", "--tokenizer", "bytes", "--json"]
    (tmp_path / "again").mkdir()
    check = json.loads(export(kiln, tmp_path / "model", tmp_path / "again", *how)[0].stdout)
    assert 1e-6 < check["kl_divergence"] < 0.1  # A file that is exact stays below the first.


def test_gpt_osss_pattern_gives_the_same_ids(kiln, tmp_path):
    file = write_family(tmp_path / "tokenizer", "o200k")
    _, out = export(kiln, TINY, tmp_path, "--tokenizer", file)
    text = "It's theKiln's 12345th FIRING, isn't it?/\n\n  Yes."
    with llama_cpp.serving(out) as server:
        assert server.ids(text) == Tokenizer.from_file(str(file)).encode(text).ids


def rounded(values, dtype):
    """The nearest values of a GGUF type. Q8_0 stores 32 values as bytes and an fp16 scale."""
    if dtype != "q8_0":
        return values.to(torch.float16 if dtype == "f16" else torch.bfloat16).float()
    blocks = values.reshape(-1, 32)
    scales = blocks.abs().amax(1, keepdim=True) / 127
    return ((blocks / scales).round() * scales.half().float()).reshape(values.shape)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0"])
@torch.no_grad()
def test_narrow_types_err_by_their_rounding(kiln, dtype, tmp_path):
    model, ids = oracle.random_model(MODELS["8-on-2"]).eval(), list(b"A kiln is an oven")
    model.save_pretrained(tmp_path / "model")
    flags = ["--dtype", dtype, "--tokenizer", "bytes", "--json"]
    done, out = export(kiln, tmp_path / "model", tmp_path, *flags)
    assert json.loads(done.stdout)["max_logit_difference"] > 0
    with llama_cpp.serving(out) as server:
        # The server answers only with whole characters. The bias does not enter the probabilities.
        answer = server.ask(
            "/completion", prompt=ids, n_predict=1, n_probs=331, logit_bias=[[97, 99]]
        )
    top = sorted(answer["completion_probabilities"][0]["top_logprobs"], key=lambda t: t["id"])

    def logits():
        return model(torch.tensor([ids])).logits[0, -1].double()

    # Each error is a standard deviation over the vocabulary, which softmax's shift does not change.
    exact = logits()
    error = (torch.tensor([token["logprob"] for token in top]) - exact).std()
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        matrix.copy_(rounded(matrix, dtype))
    of_weights = (logits() - exact).std()
    for linear in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        linear.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], dtype))
    of_both = (logits() - exact).std()
    # llama.cpp has the same rounded weights, and may round each matmul's input as well. The errors
    # come through 128 channels, so their size varies by 1/√(2·128), and 1.25 is four times that.
    assert of_weights / 1.25 < error < 1.25 * of_both


@pytest.mark.parametrize(
    "family", ["gpt2", "smollm2", "llama3", "qwen", "qwen3_5", "llama2", "mistral", "gemma"]
)
def test_each_tokenizer_gives_the_same_ids(kiln, family, tmp_path):
    file = write_family(tmp_path / "tokenizer", family)
    _, out = export(kiln, TINY, tmp_path, "--tokenizer", file)
    tokenizer, rng = Tokenizer.from_file(str(file)), random.Random(0)
    with llama_cpp.serving(out) as server:
        for _ in range(100):
            # This keeps clear of the differences that docs/export.md lists.
            text = random_text(rng, 20, 0 if family == "smollm2" else 0.1).replace("<0x41>", "")
            text = unicodedata.normalize("NFC", text) if family.startswith("qwen") else text
            text = "a" + text.replace("<", "") if family in ("mistral", "smollm2") else text
            assert server.ids(text) == tokenizer.encode(text).ids, repr(text)


def test_gemma4_gets_its_merges(kiln, tmp_path):
    file = write_family(tmp_path / "tokenizer", "gemma")
    # In Gemma's own vocabulary, a token with a newline has nothing else.
    fields = json.loads(file.read_text())
    vocab, merges = fields["model"]["vocab"], fields["model"]["merges"]
    mixed = {name for name in vocab if "\n" in name and name.strip("\n")}
    fields["model"]["vocab"] = {f"<unused{i}>" if n in mixed else n: i for n, i in vocab.items()}
    fields["model"]["merges"] = [pair for pair in merges if "".join(pair) not in mixed]
    file.write_text(json.dumps(fields))
    _, out = export(kiln, "arch=gemma4,layers=2,heads=2,channels=64", tmp_path, "--tokenizer", file)
    assert b"tokenizer.ggml.merges" in out.read_bytes()
    tokenizer, rng = Tokenizer.from_file(str(file)), random.Random(0)
    with llama_cpp.serving(out) as server:
        for _ in range(100):
            text = random_text(rng, 20, 0.1).replace("<0x41>", "")
            assert server.ids(text) == tokenizer.encode(text).ids, repr(text)


@pytest.mark.parametrize(
    ("family", "template"), [("llama3", "llama3"), ("qwen", "qwen2_5"), ("mistral", "qwen2_5")]
)
def test_a_chat_gets_the_same_prompt(kiln, family, template, tmp_path):
    folder = chats.write_tokenizer(
        tmp_path / "t", family, chats.stock_template(template).read_text()
    )
    _, out = export(kiln, TINY, tmp_path, "--tokenizer", folder)
    messages = chats.chat("Is it hot?", "Very.", "How hot?", system="Be brief.")["messages"]
    (tmp_path / "chat.jsonl").write_text(
        json.dumps(chats.chat("Is it hot?", "Very.", "How hot?", "1200", system="Be brief."))
    )
    flags = ["--model", TINY.replace("context=64", "context=512"), "--tokenizer", folder]
    example = kiln.json("inspect", *flags, "--data", tmp_path / "chat.jsonl")["examples"][0]
    answer = "".join(map(str, example["scored"])).rindex("01") + 1
    with llama_cpp.serving(out) as server:
        assert server.chat_ids(messages) == example["ids"][:answer]


@pytest.mark.heavy
def test_smollm_answers_and_stops_as_in_kiln(kiln, download, tmp_path):
    folder, question = download(SMOLLM), "What is the capital of France?"
    _, out = export(kiln, folder, tmp_path, "--dtype", "bf16")
    ours = kiln.json(
        "generate", "--model", folder, "--chat", "--prompt", question, "--temperature", 0
    )
    with llama_cpp.serving(out, context=256) as server:
        theirs = server.ask("/v1/chat/completions", **chats.chat(question), temperature=0)
    assert theirs["choices"][0]["message"]["content"] == ours["text"]
    assert theirs["choices"][0]["finish_reason"] == "stop"


def test_llama_quantize_takes_the_file_of_an_adapter(kiln, tmp_path):
    (tmp_path / "text.txt").write_text("abc " * 99)
    flags = ["--data", tmp_path / "text.txt", "--lora", 2, "--lr", 0.01, "--steps", 60]
    kiln.run("train", "--model", TINY, *flags, "--train-embeddings", "--out", tmp_path / "run")
    _, out = export(kiln, tmp_path / "run", tmp_path)
    quantize = [llama_cpp.program("llama-quantize"), out, tmp_path / "small.gguf", "Q4_K_M"]
    subprocess.run(quantize, check=True, capture_output=True)
    with llama_cpp.serving(tmp_path / "small.gguf", context=64) as server:
        assert (
            server.ask("/completion", prompt="abc a", n_predict=6, temperature=0)["content"]
            == "bc abc"
        )


def test_what_llama_cpp_would_get_wrong_is_refused(kiln, tmp_path):
    digits = {"type": "Sequence", "pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]}
    config = copy.deepcopy(MODELS["qwen2"])
    config.rope_parameters = YARN
    config.save_pretrained(tmp_path / "yarn")
    for model, tokenizer, phrase in [
        (TINY, write_family(tmp_path / "a", "gpt2", pre_tokenizer=digits), "pre-tokenizer"),
        (TINY, write_family(tmp_path / "b", "gpt2", normalizer={"type": "NFKC"}), "normalizer"),
        (tmp_path / "yarn" / "config.json", "bytes", "beta_fast"),
        (TINY.replace("llama", "gemma4"), "bytes", "no layer with a window"),
    ]:
        assert phrase in export(kiln, model, tmp_path, "--tokenizer", tokenizer, status=2)[0].stderr
    assert not list(tmp_path.glob("*gguf*"))


def test_a_file_that_would_answer_worse_is_not_kept(kiln, tmp_path):
    """A channel that the norm switches off has weights so large that Q8_0 loses all beside it."""
    kiln.run(
        "convert",
        "--model",
        TINY + ",tied=false",
        "--to",
        "hf",
        "--tokenizer",
        "bytes",
        "--out",
        tmp_path / "m",
    )
    path = tmp_path / "m" / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] *= 20
    tensors["lm_head.weight"][:, ::32], tensors["model.norm.weight"][::32] = 1e5, 0
    save_file(tensors, path)
    assert "not kept" in export(kiln, path.parent, tmp_path, "--dtype", "q8_0", status=1)[0].stderr
    assert "too large for fp16" in export(kiln, path.parent, tmp_path, status=2)[0].stderr
    assert not list(tmp_path.glob("*gguf*"))
    export(kiln, path.parent, tmp_path, "--dtype", "bf16")
