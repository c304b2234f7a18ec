"""The real model that the tests move. Running this downloads it."""

import hashlib

import torch
from huggingface_hub import snapshot_download


def folder() -> str:
    return snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )


def digest(tensor: torch.Tensor) -> str:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(data).hexdigest()}"


if __name__ == "__main__":
    folder()
