"""Runs a recipe: through ninja, or in NVRTC."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from . import tools
from .recipes import SOURCES, TORCH, Recipe, include_folders
from .tools import BuildError

_PASSING = re.compile("No space left|quota exceeded|[Kk]illed|out of memory|Cannot allocate")


class Rejected(BuildError):
    """The build failed in a way that another try would only repeat."""


def _rejected(compiler: str, output: str) -> BuildError:
    lines = output.splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines[-3:]
    detail = "\n".join(line[:300] for line in errors[:5])
    return (BuildError if _PASSING.search(output) else Rejected)(f"{compiler} failed:\n{detail}")


def _run_nvrtc(recipe: Recipe) -> bytes:
    nvrtc = tools.find_nvrtc()
    flags = [flag.encode() for flag in (*recipe.units[0].flags, f"-I{SOURCES}")]
    _, program = nvrtc.nvrtcCreateProgram(recipe.program.encode(), b"safe_ops.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise _rejected("NVRTC", f"{status.name}\n{log[:-1].decode(errors='replace')}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_recipe(recipe: Recipe, folder: Path) -> Path:
    """Build in an empty folder, and return the result."""
    if recipe.program:
        (folder / "cubin").write_bytes(_run_nvrtc(recipe))
        return folder / "cubin"
    compiler, ninja, is_host = tools.command_for(recipe), tools.find_ninja(), recipe.name != "cuda"
    if is_host:
        tools.require_headers()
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
    link = [*recipe.link_flags, *(tools.runtime_flags(compiler) if is_host else ())]
    step("library.so", objects, ["-shared", *objects, f"-L{TORCH}/lib", *link])
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")

    run = subprocess.run(
        [ninja, f"-j{os.cpu_count() or 1}"], cwd=folder, capture_output=True, text=True, errors="replace"
    )
    if run.returncode not in (0, 1):
        raise BuildError("the build was interrupted")
    if run.returncode:
        complaint = tools.age_complaint(compiler) if is_host else None
        raise Rejected(complaint) if complaint else _rejected(shlex.join(compiler), run.stdout + run.stderr)
    return folder / "library.so"
