"""Runs a recipe through ninja."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from .recipes import SOURCES, TORCH, Recipe, include_folders


class BuildError(RuntimeError):
    """The extension could not be built or loaded. The message gives cause and fix."""


def find_compiler() -> list[str]:
    if sys.platform == "win32":
        raise BuildError("the extension does not build on Windows; WSL can build it")
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise BuildError(f"CXX names {chosen[0]!r}, which is not a compiler here")
        return chosen
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise BuildError("no C++ compiler was found; install g++ or set CXX")


def find_nvcc() -> list[str]:
    if torch.version.cuda is None:
        raise BuildError(f"torch {torch.__version__} is not a CUDA build")
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    candidates = [f"{home}/bin/nvcc" for home in homes if home]
    for candidate in (*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"):
        if path := shutil.which(candidate):
            return [path]
    raise BuildError("nvcc was not found; install the CUDA toolkit or set CUDA_HOME")


def find_tools(recipe: Recipe) -> tuple[list[str], str]:
    """The recipe's compiler, and ninja."""
    compiler = find_nvcc() if recipe.name == "cuda" else find_compiler()
    try:  # The package's binary is not on PATH unless its environment was activated.
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    ninja = shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")
    if not ninja:
        raise BuildError("ninja was not found; pip install ninja")
    return compiler, ninja


def compile_recipe(recipe: Recipe, folder: Path) -> Path:
    """Build in an empty folder, and return the library."""
    compiler, ninja = find_tools(recipe)
    lines = ["rule run", "  command = $line", "  description = $out"]

    def step(output: str, inputs: list[str], arguments: list[str]) -> None:
        line = shlex.join([*compiler, *arguments, "-o", output]).replace("$", "$$")
        lines.extend([f"build {output}: run {' '.join(inputs)}", f"  line = {line}"])

    objects = []
    for number, unit in enumerate(recipe.units):
        source = f"unit{number}{Path(unit.sources[0]).suffix}"
        (folder / source).write_text("".join(f'#include "{s}"\n' for s in unit.sources))
        includes = [f"-I{SOURCES}"]
        for path in include_folders() if unit.uses_torch else ():
            includes += ["-isystem", path]
        objects.append(f"unit{number}.o")
        step(objects[-1], [], [*unit.flags, *includes, "-c", source])
    step("library.so", objects, ["-shared", *objects, f"-L{TORCH}/lib", *recipe.link_flags])
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")

    run = subprocess.run(
        [ninja], cwd=folder, capture_output=True, text=True, errors="replace"
    )
    if run.returncode:
        output = (run.stdout + run.stderr).splitlines()
        errors = [line for line in output if "error" in line.lower()] or output[-3:]
        hint = "\nInstall Python's headers." if "Python.h" in run.stdout else ""
        detail = "\n".join(line[:300] for line in errors[:5])
        raise BuildError(f"{shlex.join(compiler)} failed:\n{detail}{hint}")
    return folder / "library.so"
