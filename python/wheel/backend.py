"""maturin's build backend, with the `railcast` command added: maturin packs a module or a program,
but not both."""

import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import maturin
from maturin import *  # noqa: F403

# maturin packs what it finds here.
DATA = Path("railcast._native.data")


def build_command() -> str:
    command = ["cargo", "build", "--release", "--workspace", "--bin", "railcast"]
    command.append("--message-format=json-render-diagnostics")
    messages = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return next(filter(None, (json.loads(line).get("executable") for line in messages)))


def with_command(build: Callable[..., str]) -> Callable[..., str]:
    def hook(*args: Any, **kwargs: Any) -> str:
        (DATA / "scripts").mkdir(parents=True, exist_ok=True)
        try:
            subprocess.run(["strip", "-o", DATA / "scripts/railcast", build_command()], check=True)
            return build(*args, **kwargs)
        finally:
            shutil.rmtree(DATA)

    return hook


build_wheel = with_command(maturin.build_wheel)
build_editable = with_command(maturin.build_editable)
