"""The real model that the tests move. Running this downloads it."""

import hashlib
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def folder() -> str:
    paths = [hf_hub_download(MODEL, file) for file in FILES]
    return str(Path(paths[0]).parent)


def digest(tensor: torch.Tensor) -> str:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(data).hexdigest()}"


if __name__ == "__main__":
    folder()
