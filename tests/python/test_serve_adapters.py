"""Several adapters on one base, against PEFT and against each one alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel
from served import PLAIN, serving
from test_lora import FAMILIES, ON_EXPERTS, chats, trained, write_adapter, write_base  # noqa: F401
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.heavy

PROMPT = [5, 7, *range(10, 60), 7, 9]


def adapter_flags(folders):
    return [word for name, folder in folders.items() for word in ("--adapter", f"{name}={folder}")]


def scored(server, name, **more):
    """The answer, and how many of the prompt's tokens were cached."""
    asked = {"model": name, "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "logprobs": 0}
    status, answer = server.ask(PLAIN, asked | more)
    assert (status, answer.get("model")) == (200, name), answer
    return answer["choices"][0]["logprobs"], answer["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "llama", "qwen3_5", "gemma4"])
def test_each_row_of_a_batch_gets_its_own_adapter(kiln, device, family, tmp_path):
    base = write_base(tmp_path / "base", family)
    rows = (
        [7, 12]
        if FAMILIES[family].tie_word_embeddings
        else {"embed_tokens": [7, 12], "lm_head": [7, 12]}
    )
    some = ["c_fc"] if family == "gpt2" else ["v_proj", "up_proj"]
    options = {
        "all": {"exclude_modules": ["per_layer_model_projection"]} if family == "gemma4" else {},
        "some": {"r": 20, "target_modules": some, "use_rslora": True},
        "rows": {"r": 3, "target_modules": some, "trainable_token_indices": rows},
    }
    folders = {name: write_adapter(base, tmp_path / name, **own) for name, own in options.items()}
    names = [str(base), *folders]
    flags = ["--device", device, "--precision", "fp32"]
    with serving(kiln, base, *flags, *adapter_flags(folders)) as server:
        assert [model["id"] for model in server.ask("/v1/models")[1]["data"]] == names
        # No model may take over the pages that another has filled.
        alone, cached = zip(*(scored(server, name) for name in names), strict=True)
        assert not any(cached)
        with ThreadPoolExecutor(8) as pool:
            mixed = list(pool.map(lambda name: scored(server, name), names * 4))
            echoed = list(pool.map(lambda name: scored(server, name, echo=True)[0], names))
    assert len({tuple(answer["token_logprobs"]) for answer in alone}) == len(names)
    for (answer, count), wanted in zip(mixed, alone * 4, strict=True):
        assert (answer["tokens"], count) == (wanted["tokens"], 32)
        assert answer == wanted or device != "cpu"

    for name, answer, whole in zip(names, alone, echoed, strict=True):
        model = AutoModelForCausalLM.from_pretrained(base)
        if name in folders:
            model = PeftModel.from_pretrained(model, folders[name])
        with torch.no_grad():
            logits = model.eval()(torch.tensor([PROMPT])).logits[0].double()
        rows = logits.log_softmax(-1)
        wanted = [*rows[range(len(PROMPT) - 1), PROMPT[1:]].tolist(), rows[-1].max().item()]
        # Each side rounds some nine sums of up to 256 terms in each layer.
        limit = (
            2 * 9 * model.config.num_hidden_layers * 256**0.5 * 2**-24 * logits.abs().max().item()
        )
        assert whole["token_logprobs"][1 : len(PROMPT) + 1] == pytest.approx(wanted, abs=limit)
        assert answer["token_logprobs"][0] == pytest.approx(wanted[-1], abs=limit)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


def test_only_a_listed_name_is_answered(kiln, base, tmp_path):
    with serving(kiln, base, *adapter_flags({"a": write_adapter(base, tmp_path)})) as server:
        assert server.ask("/v1/models/a")[1]["id"] == "a"
        status, answer = server.ask(PLAIN, {"model": "b", "prompt": "a"})
        assert (status, answer["error"]["code"]) == (404, "model_not_found")
        assert server.ask(PLAIN, {"prompt": "a"})[0] == 400


def test_adapters_that_cannot_share_the_base_are_refused(kiln, base, chats, tmp_path):  # noqa: F811
    def refusal(model, *entries):
        flags = [word for entry in entries for word in ("--adapter", entry)]
        return kiln.run("serve", "--model", model, "--port", 0, *flags, status=2).stderr

    plain = trained(kiln, base, chats, tmp_path / "plain", "--lora", 2, "--steps", 1)["model"]
    small = tmp_path / "small"
    trained(kiln, base, chats, small, "--lora", 2, "--steps", 1, "--quantize", "nf4")
    whole = write_adapter(base, tmp_path / "whole", modules_to_save=["embed_tokens"])
    mixture = write_base(tmp_path / "mixture", "qwen3_moe")
    on_experts = write_adapter(mixture, tmp_path / "experts", **ON_EXPERTS)
    other = write_base(tmp_path / "other")
    trained(kiln, other, chats, tmp_path / "tuned", "--steps", 1)
    assert "expected NAME=PATH" in refusal(base, plain)
    assert "has that name" in refusal(base, f"a={plain}", f"a={plain}")
    assert "is a whole model" in refusal(base, f"a={base}")
    assert "is an adapter itself" in refusal(plain, f"a={plain}")
    assert "has other values" in refusal(tmp_path / "tuned", f"a={plain}")
    assert "choose one base" in refusal(base, f"a={plain}", f"b={small}")
    assert "serve it alone" in refusal(base, f"a={whole}")
    assert "serve it alone" in refusal(mixture, f"a={on_experts}")

    with serving(kiln, base, "--adapter", f"a={small}", "--device", "cpu") as server:
        shared = scored(server, "a")[0]["token_logprobs"]
    flags = ["--prompt-ids", *PROMPT, "--max-tokens", 12, "--temperature", 0, "--logprobs", 0]
    alone = kiln.json("generate", "--model", small, *flags, "--device", "cpu")["logprobs"]
    assert shared == pytest.approx(alone, rel=2**-16)
    assert json.loads(next(small.glob("step_*/adapter_base.json")).read_text())["nf4"]
