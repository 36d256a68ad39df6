"""Transformers' models as the reference, and llm.c's file layouts from their description."""

import contextlib
import copy
import math
from unittest import mock

import torch
from files import header
from transformers import AutoModelForCausalLM, GPT2Config

STEPS = 10
# With the usual 1e-8, Adam's first step is the gradient's sign. A small tensor's error then only
# counts the elements so near 0 that rounding flipped them, which is luck for either side. This
# value is the most that bf16's noise in a gradient comes to.
EPSILON = 1e-4
EAGER_EXPERTS = {"experts_implementation": "eager"}  # The other ways have no float64.
LLMC_KINDS = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]


def gpt2_config(layers, heads, channels, context, vocab):
    return GPT2Config(
        n_layer=layers,
        n_head=heads,
        n_embd=channels,
        n_positions=context,
        vocab_size=vocab,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    )


def with_its_limit(model):
    """Transformers 5.17 clamps gpt-oss's experts at 7, whatever the config says."""
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":
            module.limit = model.config.swiglu_limit
    return model


def random_model(config, seed=0, opener=AutoModelForCausalLM):
    """The architecture's own initialisation, with noise so that no bias is 0 and no scale is 1."""
    torch.manual_seed(seed)
    model = with_its_limit(opener.from_config(copy.deepcopy(config), **EAGER_EXPERTS))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # With a quick decay, no fault in carrying the state would show.
            if name.endswith("A_log"):
                parameter.fill_(math.log(0.05))
            parameter += 0.04 * torch.randn_like(parameter)
            if name.endswith("q_norm.weight") and config.model_type.startswith("gemma4"):
                parameter /= len(parameter) ** 0.5  # Its scores have no other scale.
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1)
    return model


def make_model(layers, heads, channels, context, vocab):
    """A random GPT-2."""
    return random_model(gpt2_config(layers, heads, channels, context, vocab))


def parameters_of(model):
    """By their names, without the prefix of the model's body. A tied head is left out."""
    prefix = f"{model.base_model_prefix}."
    return {name.removeprefix(prefix): p for name, p in model.named_parameters()}


def block_matrices_of(model):
    """The parameters that Muon trains: all matrices but the embeddings and the head."""
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    outside = {module.weight for module in (*tables, model.get_output_embeddings())}
    return {
        name: p for name, p in parameters_of(model).items() if p.dim() == 2 and p not in outside
    }


def orthogonalised(update, coefficients, steps, epsilon):
    """Muon's Newton-Schulz iteration in the update's own dtype. PyTorch's always takes bf16."""
    is_tall = update.shape[0] > update.shape[1]
    x = update.T if is_tall else update
    x = x / x.norm().clamp(min=epsilon)
    a, b, c = coefficients
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.T if is_tall else x


def run(model, tokens, targets, dtype, device="cpu", muon=None):
    """What kiln_probe writes, in float64, fp32, or fp32 with bf16 autocast.

    `muon` is None for AdamW alone, or a dict of further arguments for torch.optim.Muon.
    """
    model = copy.deepcopy(model).to(device, torch.float64 if dtype == torch.float64 else None)
    named = parameters_of(model)
    by_muon = block_matrices_of(model) if muon is not None else {}
    by_adamw = [p for name, p in named.items() if name not in by_muon]
    decaying = {p for name, p in named.items() if p.dim() > 1 and not name.endswith("bias")}
    groups = [
        {"params": [p for p in by_adamw if p in decaying], "weight_decay": 0.1},
        {"params": [p for p in by_adamw if p not in decaying], "weight_decay": 0.0},
    ]
    optimizers = [torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=EPSILON)]
    if muon is not None:
        settings = {"lr": 1e-3, "weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}
        optimizers.append(torch.optim.Muon(by_muon.values(), **settings | muon))
    full_precision_muon = mock.patch(
        "torch.optim._muon._zeropower_via_newtonschulz", orthogonalised
    )
    results = {}
    step_losses = []
    for x, y in zip(tokens.to(device).chunk(STEPS), targets.to(device).chunk(STEPS), strict=True):
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = model(x)
        logits = output.logits.flatten(0, 1)
        wide = logits if dtype == torch.float64 else logits.float()
        losses = torch.nn.functional.cross_entropy(wide, y.flatten(), reduction="none").view_as(y)
        model.zero_grad()
        balance = output.get("aux_loss", 0) * getattr(model.config, "router_aux_loss_coef", 0)
        (losses.mean() + balance).backward()
        if not results:
            results = {f"grad.{name}": p.grad.clone() for name, p in named.items()}
            results |= {"logits": logits, "losses": losses}
        step_losses.append(losses)
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        with contextlib.nullcontext() if dtype == torch.bfloat16 else full_precision_muon:
            for optimizer in optimizers:
                optimizer.step()
    results["step_losses"] = torch.cat(step_losses)
    results |= {f"trained.{name}": p for name, p in named.items()}
    return {name: value.detach().double().cpu() for name, value in results.items()}


def raw(tensor, dtype=torch.float32):
    return tensor.detach().to(dtype).contiguous().flatten().view(torch.uint8).numpy().tobytes()


def llmc_layout(tensors, config, stored_vocab, dtype=torch.float32):
    padding = (0, 0, 0, stored_vocab - config.vocab_size)
    parts = [torch.nn.functional.pad(tensors["wte.weight"], padding), tensors["wpe.weight"]]
    for kind in LLMC_KINDS:
        for part in ("weight", "bias"):
            parts += [tensors[f"h.{i}.{kind}.{part}"].t() for i in range(config.n_layer)]
    parts += [tensors["ln_f.weight"], tensors["ln_f.bias"]]
    return b"".join(raw(part, dtype) for part in parts)


def padded_vocab(config):
    return -(-config.vocab_size // 128) * 128


def llmc_model(model, version):
    c = model.config
    stored = c.vocab_size if version == 1 else padded_vocab(c)
    sizes = (c.n_positions, c.vocab_size, c.n_layer, c.n_head, c.n_embd, stored * (version != 1))
    dtype = torch.bfloat16 if version == 5 else torch.float32
    return header(20240326, version, *sizes) + llmc_layout(parameters_of(model), c, stored, dtype)


def debug_state(model, tokens, targets, version=2):
    model.zero_grad()
    logits = model(tokens).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    grads = {name: p.grad for name, p in parameters_of(model).items()}
    stored = model.config.vocab_size if version == 1 else padded_vocab(model.config)
    return (
        header(20240327, version, *tokens.shape)
        + raw(tokens, torch.int32)
        + raw(targets, torch.int32)
        + raw(logits)
        + raw(loss)
        + llmc_layout(grads, model.config, stored)
    )


def activations(model, tokens):
    """A kernel verification file in the compact layout."""
    records = []
    body = model.transformer

    def keep(_module, _inputs, output):
        records.append(output)

    def keep_input(_module, inputs):
        records.append(inputs[0])

    hooks = [body.ln_f.register_forward_pre_hook(keep_input), body.ln_f.register_forward_hook(keep)]
    for block in body.h:
        attn, mlp = block.attn, block.mlp
        for module in (block.ln_1, attn.c_proj, block.ln_2, mlp.c_proj):
            hooks.append(module.register_forward_pre_hook(keep_input))
        for module in (block.ln_1, attn.c_attn, attn.c_proj, block.ln_2, mlp.c_fc, mlp.c_proj):
            hooks.append(module.register_forward_hook(keep))
    with torch.no_grad():
        body(tokens)
    for hook in hooks:
        hook.remove()
    return (
        header(20250211, 1, *tokens.shape) + raw(tokens, torch.int32) + b"".join(map(raw, records))
    )
