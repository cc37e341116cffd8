"""Writes a DFlash2 drafter with random weights for a model that has none, in the proportions of the 27B's.

None of its drafts is accepted, so timing it shows what such a drafter costs while it does not pay.
"""

import argparse
import json
from pathlib import Path

import tiny_models
import torch
from dflash_drafter import Drafter, Json
from safetensors.torch import save_file

PUBLISHED = Path(__file__).parents[1] / "gpu/qwen-27b-dflash2/config.json"


def scaled_config(target: Json) -> Json:
    config: Json = json.loads(PUBLISHED.read_bytes())
    width, n_target_layers = target["hidden_size"] / config["hidden_size"], target["num_hidden_layers"]
    n_layers = round(config["num_hidden_layers"] * n_target_layers / config["num_target_layers"])
    n_kv_heads = round(config["num_key_value_heads"] * width)
    taps = [(2 * i + 1) * n_target_layers // (2 * n_layers) for i in range(n_layers)]
    return config | {
        "hidden_size": target["hidden_size"],
        "vocab_size": target["vocab_size"],
        "intermediate_size": round(config["intermediate_size"] * width / 256) * 256,
        "num_attention_heads": n_kv_heads * config["num_attention_heads"] // config["num_key_value_heads"],
        "num_key_value_heads": n_kv_heads,
        "num_hidden_layers": n_layers,
        "num_target_layers": n_target_layers,
        "layer_types": config["layer_types"][:1] * n_layers,
        "dflash_config": config["dflash_config"] | {"mask_token_id": 0, "target_layer_ids": taps},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the model's config.json")
    parser.add_argument("folder", type=Path, help="where to write the drafter")
    args = parser.parse_args()
    config = scaled_config(json.loads(args.config.read_bytes()))
    torch.manual_seed(0)
    args.folder.mkdir(exist_ok=True)
    save_file(Drafter(config).bfloat16().state_dict(), args.folder / "model.safetensors", {"format": "pt"})
    tiny_models.write_json(args.folder / "config.json", config)


if __name__ == "__main__":
    main()
