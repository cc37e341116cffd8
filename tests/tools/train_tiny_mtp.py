"""Trains tests/fixtures/tiny-mtp, a tiny Qwen3.5 hybrid with an MTP head, on Python's standard library and manual.

It takes a few minutes of one core. The weights depend on the processor and on Python's version, so run
make_mtp_reference.py afterwards.
"""

import argparse
import json
import shutil
import sysconfig
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tiny_models
import torch
import transformers
from mtp_head import Head
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
TEXT = tiny_models.HYBRID_TEXT | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
}
MODULES = "argparse configparser ftplib gettext mailbox optparse pathlib shutil smtplib tarfile tempfile threading"
HELD_OUT_MODULES = "calendar cmd imaplib queue sched zipapp"
HELD_OUT_TOPICS = "assignment calls comparisons formatstrings import typesmapping"
PROMPTS_PER_TEXT, PROMPT_CHARACTERS = 4, 200

BATCH, ROWS, CHAIN = 4, 128, 3
LEARNING_RATE = 4e-3

Model = Any  # A transformers causal language model.


def source(module: str) -> str:
    return Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text(encoding="utf-8")


def training_tokens() -> Tensor:
    """Some topics repeat others whole, so the prose goes by paragraph: each once, and none that is held out."""
    seen = {paragraph for name in HELD_OUT_TOPICS.split() for paragraph in topics[name].split("\n\n")}
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    texts = ["\n\n".join(p for p in paragraphs if p not in seen), *map(source, MODULES.split())]
    tokenizer = Tokenizer.from_file(str(FIXTURES / "tiny-hybrid" / "tokenizer.json"))
    return torch.tensor([token for text in texts for token in [*tokenizer.encode(text).ids, tiny_models.END_OF_TEXT]])


def held_out_prompts() -> dict[str, list[str]]:
    def excerpts(text: str) -> list[str]:
        starts = (text.index("\n", len(text) * (i + 1) // (PROMPTS_PER_TEXT + 1)) + 1 for i in range(PROMPTS_PER_TEXT))
        return [text[start : start + PROMPT_CHARACTERS].rsplit(" ", 1)[0].rstrip() for start in starts]

    return {
        "code": [prompt for module in HELD_OUT_MODULES.split() for prompt in excerpts(source(module))],
        "prose": [prompt for name in HELD_OUT_TOPICS.split() for prompt in excerpts(topics[name])],
    }


def initialise(module: torch.nn.Module) -> None:
    """Norms start far from the identity, and stay so: one that is skipped or taken for another then shows."""
    for name, weight in module.named_parameters():
        if "norm" in name:
            weight += 0.3 * torch.randn_like(weight)
        elif name.endswith("A_log"):
            weight.copy_(torch.linspace(-4, -1, len(weight)))
        elif "conv1d" in name:
            weight.normal_(std=0.4)
        elif weight.dim() == 2:
            ends_a_block = name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
            weight.normal_(std=0.02 if ends_a_block else 0.06)


def head_loss(head: Head, embedding: Tensor, tokens: Tensor, hidden: Tensor, logits: Tensor) -> Tensor:
    """The divergence from the model's own distribution, along chains that read the head's own states."""
    n_rows = hidden.shape[1] - CHAIN
    wanted, state, losses = logits.softmax(-1), hidden[:, :n_rows], []
    passes: list[tuple[Tensor, Tensor]] = []
    for link in range(1, CHAIN + 1):
        state = head(embedding[tokens[:, link : link + n_rows]], state, passes)
        drafted = (state @ embedding.T).log_softmax(-1)
        losses.append(-(wanted[:, link : link + n_rows] * drafted).sum(-1).mean())
    return torch.stack(losses).mean()


def train(model: Model, head: Head, n_steps: int, head_starts: int, head_batch: int) -> None:
    text = training_tokens()
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], betas=(0.9, 0.98), fused=True)
    for step in range(n_steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 30, 1, 2 * (1 - step / n_steps))
        tokens = text[torch.randint(len(text) - ROWS, (BATCH, 1)) + torch.arange(ROWS + 1)]
        hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        logits = model.lm_head(hidden)
        losses = [functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())]
        if step >= head_starts:
            followed = (x[:head_batch].detach() for x in (tokens, hidden, logits))
            losses.append(head_loss(head, model.lm_head.weight.detach(), *followed))
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        for part in (model, head):
            torch.nn.utils.clip_grad_norm_(part.parameters(), 1.0)
        optimizer.step()
        if step % 50 == 0 or step == n_steps - 1:
            print(f"step {step}, {time.process_time():.0f} CPU s:", *(f"{x.item():.3f}" for x in losses), flush=True)


def refine_head(model: Model, head: Head) -> None:
    """Against the finished model, as it is saved."""
    torch.manual_seed(1)
    for weight in *model.parameters(), *head.parameters():
        weight.data = weight.data.bfloat16().float()
    train(model.requires_grad_(False), head, n_steps=800, head_starts=0, head_batch=BATCH)


def write(folder: Path, model: Model, head: Head) -> None:
    weights = model.model.state_dict(prefix="model.language_model.") | head.state_dict(prefix="mtp.")
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: w.bfloat16() for name, w in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    config = tiny_models.HYBRID | {"text_config": TEXT, "tie_word_embeddings": True}
    tiny_models.write_json(folder / "config.json", config)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        shutil.copy(FIXTURES / "tiny-hybrid" / name, folder)
    (folder / "prompts.json").write_text(json.dumps(held_out_prompts(), indent=1) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=FIXTURES / "tiny-mtp")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(**{key: value for key, value in TEXT.items() if key != "dtype"})
    model, head = transformers.Qwen3_5ForCausalLM(config), Head(config)
    with torch.no_grad():
        initialise(model)
        initialise(head)
    # At first the model changes too fast for the head to follow.
    train(model, head, n_steps=1200, head_starts=420, head_batch=2)
    refine_head(model, head)
    write(args.output, model, head)


if __name__ == "__main__":
    main()
