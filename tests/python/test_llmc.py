"""`kiln llmc` against llm.c's behaviour, worked out from its description with NumPy and PyTorch."""

import copy
import itertools
import math
import re
import struct

import numpy as np
import oracle
import pytest
import torch
from files import header, hellaswag_file, write_shard

B, T, VOCAB = 2, 8, 200
STEP_LINE = re.compile(
    r"^step +(\d+)/\d+ \| loss (\d+\.\d{6}) \(\+nanz\)\| norm (\d+\.\d{4}) \(\+nanz\)\| "
    r"lr (\d\.\d\de[-+]\d\d) \| \d+\.\d\d ms \| -?\d+\.\d% bf16 MFU \| \d+ tok/s$",
    re.MULTILINE,
)


def samples_in_order(shards, twister):
    def permuted(items):
        for i in range(len(items) - 1, 0, -1):
            j = int(twister.randint(1 << 32, dtype=np.uint32)) % (i + 1)
            items[i], items[j] = items[j], items[i]
        return items

    order = list(range(len(shards)))
    while True:
        for shard in permuted(order):
            for sample in permuted(list(range((len(shards[shard]) - 1) // (B * T)))):
                yield torch.tensor(shards[shard][sample * B * T :][: B * T + 1])


def loss_of(model, ids):
    logits = model(ids[:-1].view(B, T)).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, ids[1:])


class Llmc:
    def __init__(self, kiln, folder):
        self.kiln, self.folder = kiln, folder
        self.model = oracle.make_model(2, 1, 64, 16, VOCAB)
        (folder / "model.bin").write_bytes(oracle.llmc_model(self.model, 3))
        rng = np.random.default_rng(0)
        self.shards = [rng.integers(VOCAB, size=size) for size in (70, 33, 100)]
        for index, ids in enumerate(self.shards):
            write_shard(folder / f"train_{index}.bin", ids)

    def run(self, *flags, status=0, device="cpu"):
        common = ["-e", "model.bin", "-i", "train_*.bin", "-j", "train_2.bin", "-b", B, "-t", T]
        common += ["-m", 2, "-g", 5, "--device", device]
        options = {"program": self.kiln.as_llmc, "cwd": self.folder, "status": status}
        # Of a flag that is here twice, only the later value is passed on.
        words = [*common, *flags]
        values = dict(zip(words[::2], words[1::2], strict=False))
        unpaired = words[len(words) // 2 * 2 :]
        return self.kiln.run(*itertools.chain(*values.items()), *unpaired, **options)

    def names_in(self, name):
        return sorted(path.name for path in (self.folder / name).glob("[!.]*"))


@pytest.fixture
def llmc(kiln, tmp_path):
    return Llmc(kiln, tmp_path)


def test_losses_logs_and_state_follow_llmcs_recipe(llmc, tmp_path):
    flags = ["-x", 9, "-d", 2 * B * T, "-l", 1e-3, "-u", 2, "-q", 0.1, "-c", 0.1, "-v", 4]
    done = llmc.run(*flags, "-o", "out", "-n", 9)
    lines = STEP_LINE.findall(done.stdout)
    model, twister = copy.deepcopy(llmc.model), np.random.RandomState(42)
    samples = samples_in_order(llmc.shards, twister)
    named = oracle.parameters_of(model)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() == 2)} for p in named.values()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, (number, printed_loss, printed_norm, printed_rate) in enumerate(lines):
        cosine = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / 7))
        rate = 1e-3 * ((step + 1) / 2 if step < 2 else cosine)
        loss = (loss_of(model, next(samples)) + loss_of(model, next(samples))) / 2
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        assert (int(number), printed_rate) == (step + 1, f"{rate:.2e}")
        # To the four decimals of main.log.
        assert float(printed_loss) == pytest.approx(loss.item(), abs=1e-4)
        assert float(printed_norm) == pytest.approx(norm.item(), abs=1e-4)

    log = (tmp_path / "out" / "main.log").read_text()
    kinds = [f"s:{s} {k}" for s in range(10) for k in ("tel", "trl")]
    kinds = [k for k in kinds if k[2] in ("0489" if "tel" in k else "012345678")]
    assert [line[:7] for line in log.splitlines()] == kinds
    assert re.search(r"^s:8 trl:\d\.\d{4} lr:0\.000145 norm:\d\.\d\d$", log, re.MULTILINE)
    validation = torch.tensor(llmc.shards[2])
    expected = (loss_of(model, validation[:17]) + loss_of(model, validation[16:33])).item() / 2
    assert float(re.findall(r"val loss (.*)", done.stdout)[-1]) == pytest.approx(expected, abs=1e-4)
    assert re.search(r"generating:\n---\n(\d+ ){4}\n---\ntotal average iteration time", done.stdout)

    assert llmc.names_in("out") == [
        *["DONE_00000009", "main.log", "model_00000009.bin", "state_00000009_00000.bin"]
    ]
    state = (tmp_path / "out" / "state_00000009_00000.bin").read_bytes()
    assert state[:80] == header(20240527, 1, 1, 0, 1, 1, 0, 0, 0, 0, 9)[:80]
    means = {name: optimizer.state[p]["exp_avg"] for name, p in named.items()}
    wanted = np.frombuffer(oracle.llmc_layout(means, model.config, 256), np.float32)
    found = np.frombuffer(state, np.float32, len(wanted), 1024)
    assert np.linalg.norm(found - wanted) < 1e-4 * np.linalg.norm(wanted)
    tail = state[1024 + 12 * len(wanted) :]
    shards, samples_in_shard = struct.unpack_from("<Q12xQ", tail)
    assert (shards, len(tail)) == (3, 2536 + 4 * 3 + 4 * samples_in_shard)
    _, words, position, *_ = twister.get_state()
    assert tail[-2512:-8] == struct.pack("<iI", 625 - position, position) + words.tobytes()


@pytest.mark.heavy
def test_the_initial_weights_are_pytorchs_draws(kiln, llmc, tmp_path):
    llmc.run("-e", "gpt2:d6", "-x", 0, "-v", 0, "-s", 0, "-o", "out", "-n", 1)
    kiln.run(
        "convert", "--model", "out/model_00000000.bin", "--to", "hf", "--out", "hf", cwd=tmp_path
    )
    from safetensors.torch import load_file

    found = load_file(tmp_path / "hf" / "model.safetensors")
    assert found["transformer.wte.weight"][0, :4].tolist() == pytest.approx(
        [0.038538, 0.029746, 0.018014, -0.042110], abs=5e-7
    )
    torch.manual_seed(42)
    kinds = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    for name in ["wte", "wpe", *(f"h.{i}.{kind}" for i in range(6) for kind in kinds)]:
        weight = found[f"transformer.{name}.weight"]
        weight = weight.t() if name.startswith("h.") else weight
        deviation = 0.02 / math.sqrt(12 if "c_proj" in name else 1)
        expected = torch.empty(weight.shape).normal_(0, deviation)
        # A radius is at most 6, its angle carries 2π roundoffs, and PyTorch has its own cosine.
        assert (weight - expected).abs().max() < deviation * 6 * 16 * 2**-24, name


def test_samples_use_llmcs_coins_and_tokenizer(llmc, tmp_path):
    spellings = [b"\x01", *(b"<%d>" % id for id in range(1, VOCAB))]
    body = b"".join(bytes([len(spelling)]) + spelling for spelling in spellings)
    (tmp_path / "gpt2_tokenizer.bin").write_bytes(header(20240328, 2, VOCAB, 7) + body)
    ids, state = [7], 1337
    for _ in range(T):
        state ^= state >> 12
        state ^= state << 25 & (1 << 64) - 1
        state ^= state >> 27
        coin = (state * 0x2545F4914F6CDD1D % (1 << 64) >> 40) / (1 << 24)
        cumulative = llmc.model(torch.tensor([ids])).logits[0, -1].softmax(0).cumsum(0)
        ids.append(int((cumulative <= coin).sum()))
    expected = "".join(f"<{id}>" for id in ids[1:] if id != 0)
    assert f"---\n{expected}\n---" in llmc.run("-x", 0, "-g", T + 1).stdout


@pytest.mark.parametrize("master", [1, 0])
def test_resume_goes_on_and_falls_back(llmc, tmp_path, device, master):
    flags = ["-x", 20, "-n", 3, "-w", master, "-y", 1, "-d", 2 * B * T, "-o", "out"]
    whole = STEP_LINE.findall(llmc.run(*flags, device=device).stdout)
    out = tmp_path / "out"
    last = (out / "state_00000020_00000.bin").read_bytes()
    for step in (15, 18, 20):
        (out / f"DONE_{step:08}").unlink()
    (out / "state_00000012_00000.bin").write_bytes(last[:-1])
    done = llmc.run(*flags, device=device)
    assert "passing over step 12" in done.stderr
    resumed = STEP_LINE.findall(done.stdout)
    assert resumed[0] == whole[9]
    if master or device == "cpu":  # Or else the file has only the weights' bf16 halves.
        assert resumed == whole[9:]
        assert (out / "state_00000020_00000.bin").read_bytes() == last
    assert not STEP_LINE.findall(llmc.run(*flags, device=device).stdout)
    assert "-y 1" in llmc.run(*flags, "-y", 0, status=2).stderr
    assert "-b or -t has changed" in llmc.run(*flags, "-b", 1, status=2).stderr


@pytest.mark.parametrize("name", ["main.log", "model_00000002.bin", "state_00000004_00000.bin"])
def test_a_file_that_a_run_would_replace_is_refused(llmc, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert name in llmc.run("-x", 6, "-n", 2, "-nk", 1, "-o", "out", status=2).stderr
    assert llmc.names_in("out") == [name]
    assert (tmp_path / "out" / name).read_text() == "mine"


def test_a_model_that_was_taken_out_of_its_checkpoint_is_not_pruned(llmc, tmp_path):
    llmc.run("-x", 4, "-n", 2, "-o", "out")
    (tmp_path / "out" / "DONE_00000002").unlink()
    llmc.run("-x", 8, "-n", 2, "-nk", 2, "-y", 1, "-o", "out")
    models = [name for name in llmc.names_in("out") if name.startswith("model")]
    assert models == [f"model_{step:08}.bin" for step in (2, 6, 8)]


def test_a_flag_with_two_values_is_refused(kiln):
    assert "-x is given twice, as 5 and 7" in kiln.run("llmc", "-x", 5, "-x", 7, status=2).stderr


def test_old_checkpoints_go_but_for_milestones(llmc):
    llmc.run("-x", 12, "-n", 2, "-nk", 2, "-nm", 6, "-o", "out")
    assert llmc.names_in("out")[:4] == [
        "DONE_00000006",
        "DONE_00000010",
        "DONE_00000012",
        "main.log",
    ]
    assert len(llmc.names_in("out")) == 10


def test_overfitting_hellaswag_outliers_and_the_other_flags(llmc, tmp_path, device):
    path = tmp_path / "dev" / "data" / "hellaswag" / "hellaswag_val.bin"
    path.parent.mkdir(parents=True)
    path.write_bytes(hellaswag_file([([1, 2], [[3]] * 4, label) for label in (0, 0, 1, 3)]))
    flags = ["-f", 0, "-ge", 2, "-r", 2, "-z", 1, "-pi", "tcp", "-ps", "x", "-pf", "y", "-pn", 1]
    flags += ["-pr", 0, "-pg", 1, "-k", "constant", "-u", 5, "-bs", B, "-lg", 2, "-h", 1, "-o", "o"]
    text = llmc.run(*flags, "-a", 1, "-l", 0, "-x", 3, device=device).stdout
    assert len({line[1] for line in STEP_LINE.findall(text)}) == 1
    assert "HellaSwag: 2/4 = 0.500000" in text
    assert "s:3 eval:0.5000" in (tmp_path / "o" / "main.log").read_text()
    assert text.count("no GPU" if device == "cpu" else "MHz |") == 1
    text = llmc.run("-x", 160, "-l", 0, "-sl", 1, "-sg", 0.1, "-s", 0, device=device).stdout
    assert "skipping update due to loss z-score of 1." in text
    assert "skipping update due to grad z-score of" in text


def test_llmcs_defects_are_gone(llmc, tmp_path):
    assert "val loss" not in llmc.run("-x", 1, "-v", 0).stdout
    assert re.search(r"---\n(\d+ ){99}\n---", llmc.run("-x", 1, "-g", 100).stdout)
    write_shard(tmp_path / "exact.bin", llmc.shards[2][: B * T])
    assert re.search(r"val loss 5\.", llmc.run("-x", 1, "-j", "exact.bin").stdout)


def test_a_shard_over_2_gib_is_read_at_the_right_place(llmc, tmp_path):
    count, size = (1 << 31) - 1, 256 * 16  # 4 GiB with no blocks behind it, but for one sample.
    draws = np.random.RandomState(42).randint(1 << 32, size=count // size - 1, dtype=np.uint32)
    order = list(range(count // size))
    for i, draw in zip(range(len(order) - 1, 0, -1), draws.tolist(), strict=True):
        order[i], order[draw % (i + 1)] = order[draw % (i + 1)], order[i]
    step = next(step for step, sample in enumerate(order) if 2 * sample * size > 1 << 31)
    with (tmp_path / "large.bin").open("wb") as file:
        file.write(header(20240520, 1, count))
        file.seek(1024 + 2 * order[step] * size)
        file.write(struct.pack("<H", 999))
        file.truncate(1024 + 2 * count)
    done = llmc.run("-x", step + 1, "-i", "large.bin", "-b", 256, "-t", 16, status=2)
    assert f"token {order[step] * size} has the id 999" in done.stderr


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["-lr", 1], "-lr is not one of"),
        (["-x"], "-x needs a value"),
        (["-b", "four"], "-b four"),
        (["-t", 17], "context is 16"),
        (["-d", 17], "multiple of -b × -t = 16"),
        (["-k", "step"], "cosine, linear"),
        (["-e", "gpt3:c5140"], "gpt3:c4096"),
        (["-e", "train_0.bin"], "not an llm.c model"),
        (["-i", "model.bin"], "magic 20240326"),
        (["-b", 5], "train_1.bin: it has 33 tokens, and needs at least 41"),
    ],
)
def test_bad_flags_are_named_and_leave_nothing(llmc, tmp_path, flags, phrase):
    assert phrase in llmc.run("-o", "out", *flags, status=2).stderr
    assert not (tmp_path / "out").exists()
