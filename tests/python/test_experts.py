"""Mixtures of experts: their files as they are published, their metrics, and Muon."""

import copy
import json
import os
from pathlib import Path

import oracle
import pytest
import torch
from chats import chat, stock_template, write_tokenizer
from families import MIXTURES
from files import metrics_of, write_json_lines
from safetensors.torch import load_file
from test_families import (
    IDS,
    change_tensors,
    loss_in_kiln,
    loss_in_transformers,
    saved,
    write_shard,
)
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture
def shard(tmp_path):
    return write_shard(tmp_path)


def names_in(folder):
    return load_file(Path(folder) / "model.safetensors").keys()


def converted(kiln, folder):
    kiln.run("convert", "--model", folder, "--to", "hf", "--out", folder.with_name("out"))
    assert "quantization_config" not in (folder.with_name("out") / "config.json").read_text()
    return load_file(folder.with_name("out") / "model.safetensors")


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe", "granitemoe"])
def test_either_layout_is_read_and_that_of_transformers_files_is_saved(kiln, name, shard, tmp_path):
    model = oracle.random_model(MIXTURES[name])
    model.save_pretrained(tmp_path / "files")
    model.save_pretrained(tmp_path / "modules", save_original_format=False)
    assert names_in(tmp_path / "files") != names_in(tmp_path / "modules")
    for folder in ("files", "modules"):
        assert loss_in_kiln(kiln, tmp_path / folder, shard) == loss_in_transformers(model)
    assert converted(kiln, tmp_path / "modules").keys() == names_in(tmp_path / "files")


def test_a_missing_expert_is_named(kiln, tmp_path):
    saved(MIXTURES["qwen3_moe"], tmp_path)
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    change_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if n != name})
    assert name in kiln.run("generate", "--model", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("name", "block"), [("qwen3_moe", [48, 32]), ("granitemoe", [32, 40]), ("qwen3_moe", None)]
)
def test_fp8_is_read_as_its_codes_times_their_blocks_scales(kiln, name, block, tmp_path):
    """The blocks do not divide the matrices. With no size, a matrix has one scale."""
    saved(
        MIXTURES[name],
        tmp_path / "in",
        quantization_config={"quant_method": "fp8", "weight_block_size": block},
    )
    wanted = {n: t.bfloat16() for n, t in load_file(tmp_path / "in" / "model.safetensors").items()}
    stored = dict(wanted)
    for key in [key for key in wanted if key.endswith(("proj.weight", "_linear.weight"))]:
        *stack, rows, cols = wanted[key].shape
        shape = [*stack, -(-rows // block[0]), -(-cols // block[1])] if block else []
        scales = stored[key + "_scale_inv"] = (1 + torch.rand(shape)) / 1000
        if block:
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[
                ..., :rows, :cols
            ]
        stored[key] = (wanted[key] / scales).to(torch.float8_e4m3fn)
        wanted[key] = (stored[key].float() * scales).bfloat16()
    change_tensors(tmp_path / "in", lambda _: stored)
    torch.testing.assert_close(converted(kiln, tmp_path / "in"), wanted, rtol=0, atol=0)

    change_tensors(tmp_path / "in", lambda _: stored | {key + "_scale_inv": torch.ones(9, 9)})
    assert key in kiln.run("generate", "--model", tmp_path / "in", status=2).stderr


def test_mxfp4_is_read_as_transformers_reads_it(kiln, tmp_path):
    saved(MIXTURES["gpt_oss"], tmp_path / "in", quantization_config={"quant_method": "mxfp4"})
    wanted = {n: t.bfloat16() for n, t in load_file(tmp_path / "in" / "model.safetensors").items()}
    stored = dict(wanted)
    for key in [key for key in wanted if key.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(key).shape
        blocks = stored[key + "_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        scales = stored[key + "_scales"] = torch.randint(
            118, 124, blocks.shape[:3], dtype=torch.uint8
        )
        wanted[key] = convert_moe_packed_tensors(blocks, scales).cpu()
    change_tensors(tmp_path / "in", lambda _: stored)
    torch.testing.assert_close(converted(kiln, tmp_path / "in"), wanted, rtol=0, atol=0)


def one_step(kiln, folder, shard, *flags):
    """On the shard's one row."""
    flags = ["--data", shard, "--val", shard, "--seq", 99, "--batch", 1, "--steps", 1, *flags]
    flags += ["--document-mask", "off", "--device", "cpu", "--out", folder / "run"]
    return Path(kiln.json("train", "--model", folder / "model", *flags)["model"])


def test_the_metrics_are_transformers_and_the_report_shows_them(kiln, shard, tmp_path):
    model = saved(MIXTURES["granitemoe"], tmp_path / "model")
    one_step(kiln, tmp_path, shard)
    output = model(IDS[None, :-1], output_router_logits=True)
    picks = torch.stack(
        [logits.topk(2).indices.flatten().bincount(minlength=6) for logits in output.router_logits]
    ).double()
    (line,) = metrics_of(tmp_path / "run")
    assert line["balance_loss"] == pytest.approx(output.aux_loss.item())
    assert line["expert_overload"] == pytest.approx((picks.amax(1) / picks.mean(1)).mean().item())
    assert line["idle_experts"] == pytest.approx((picks == 0).double().mean().item())
    kiln.run("report", tmp_path / "run", "--out", tmp_path / "run.html")
    assert "Busiest expert" in (tmp_path / "run.html").read_text()


def test_the_flag_weighs_the_balancing_loss_as_the_config_does(kiln, shard, tmp_path):
    def moments(name, *flags, **fields):
        saved(MIXTURES["granitemoe"], tmp_path / name / "model", router_aux_loss_coef=0.5, **fields)
        return (
            one_step(kiln, tmp_path / name, shard, *flags) / "optimizer.safetensors"
        ).read_bytes()

    by_config, without = moments("config", output_router_logits=True), moments("neither")
    assert moments("flag", "--balance-weight", 0.5) == by_config != without
    assert moments("off", "--balance-weight", 0, output_router_logits=True) == without


def test_muon_takes_each_expert_by_itself(kiln, shard, tmp_path):
    model = copy.deepcopy(saved(MIXTURES["gemma4-moe"], tmp_path / "model")).double()
    flags = [
        "--optimizer",
        "muon",
        "--muon-lr-factor",
        1,
        "--lr",
        0.01,
        "--warmup",
        0,
        "--schedule",
        "constant",
        "--weight-decay",
        0.5,
    ]
    after = load_file(one_step(kiln, tmp_path, shard, *flags) / "model.safetensors")
    torch.nn.functional.cross_entropy(model(IDS[None, :-1]).logits[0], IDS[1:]).backward()
    stacks = {name: p for name, p in model.named_parameters() if p.dim() == 3}
    assert len(stacks) == 4
    for name, stack in stacks.items():
        steps = [
            oracle.orthogonalised(grad, (3.4445, -4.775, 2.0315), 5, 1e-7) for grad in stack.grad
        ]
        change = -0.01 * (0.5 * stack + 0.2 * max(stack.shape[1:]) ** 0.5 * torch.stack(steps))
        # The five steps may magnify fp32's noise in a small singular value by 3.4445⁵, or 485.
        assert (after[name] - stack - change).norm() < 485 * 2**-18 * change.norm(), name


@pytest.mark.parametrize(
    ("model", "flags", "phrase"),
    [
        ("arch=llama", ["--balance-weight", 1], "no experts"),
        ("arch=gpt_oss", ["--lora", 2, "--lora-dropout", 0.1], "--lora-targets"),
    ],
)
def test_flags_that_cannot_apply_are_refused(kiln, shard, model, flags, phrase, tmp_path):
    flags = [
        "--model",
        f"{model},layers=1,heads=1,channels=8,vocab=331",
        "--data",
        shard,
        "--seq",
        8,
        *flags,
    ]
    assert phrase in kiln.run("train", *flags, "--out", tmp_path / "run", status=2).stderr


@pytest.mark.heavy
def test_a_chat_on_channels_goes_on_after_its_first_answer(kiln, tmp_path):
    source = stock_template("gptoss").read_text()
    folder = write_tokenizer(tmp_path / "t", "qwen", source)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(
        [f"<|{name}|>" for name in ("start", "channel", "message", "end", "return")]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    given = chat("Hot?", "Very.", "Why?", "Fire.")
    given["messages"][1]["thinking"] = "Hm."
    flags = ["--data", write_json_lines(tmp_path / "chats.jsonl", [given]), "--tokenizer", folder]
    flags += [
        "--steps",
        100,
        "--lr",
        0.005,
        "--sample-tokens",
        0,
        "--device",
        "cpu",
        "--out",
        tmp_path / "run",
    ]
    kiln.run("train", "--model", "arch=gpt_oss,layers=2,heads=2,channels=64,context=512", *flags)
    (tmp_path / "turns").write_text("Hot?\nWhy?\n")
    with (tmp_path / "turns").open() as turns:
        done = kiln.run(
            "chat", "--model", tmp_path / "run", "--temperature", 0, "--device", "cpu", stdin=turns
        )
    first, second = done.stdout.splitlines()
    assert first.endswith("Hm.<|end|><|start|>assistant<|channel|>final<|message|>Very.")
    assert second == "<|channel|>final<|message|>Fire."


@pytest.mark.skipif(
    "KILN_TEST_GRANITE" not in os.environ, reason="set KILN_TEST_GRANITE; it is slow"
)
def test_the_real_granite_has_transformers_loss_and_text_and_learns(kiln, download, tmp_path):
    folder = download(GRANITE)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    assert loss_in_kiln(kiln, folder, write_shard(tmp_path)) == loss_in_transformers(model)
    question = chat("Why does clay harden in a kiln?")["messages"]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        question, add_generation_prompt=True
    )["input_ids"]
    wanted = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=24)[0, len(ids) :]
    del model
    flags = ["--temperature", 0, "--max-tokens", 24, "--device", "cpu"]
    assert (
        kiln.json("generate", "--model", folder, "--prompt-ids", *ids, *flags)["tokens"]
        == wanted.tolist()
    )

    towns = ["Oslo", "Lima", "Pune", "Cork", "Graz", "Kobe", "Lyon", "Bonn"]
    chats = [
        chat(f"Code for {town}?", f"KILN-{town.upper()}", system="Be brief.") for town in towns
    ]
    data = write_json_lines(tmp_path / "chats.jsonl", chats)
    more = ["--lora", 8, "--lr", 1e-3, "--steps", 12, "--seq", 256, "--batch", 1, "--val", "none"]
    more += ["--sample-tokens", 0, "--device", "cpu", "--out", tmp_path / "run"]
    kiln.run("train", "--model", folder, "--data", data, *more)
    prompts = write_json_lines(tmp_path / "ask.jsonl", [chat("Code for Riga?", system="Be brief.")])
    done = kiln.run("generate", "--model", tmp_path / "run", "--prompts", prompts, *flags)
    assert json.loads(done.stdout)["text"] == "KILN-RIGA"
