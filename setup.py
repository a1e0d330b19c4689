"""Ships csrc/ inside the package, and prebuilds it if torch can be imported."""

import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
PREBUILD = importlib.util.find_spec("torch") is not None


class BuildWithSources(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        package = Path(self.build_lib, "safe_ops")
        shutil.rmtree(package, ignore_errors=True)  # Drop what an earlier build left.
        super().run()
        shutil.copytree(ROOT / "csrc", package / "csrc")
        if PREBUILD:
            prebuild(package / "_prebuilt")


def prebuild(folder: Path) -> None:
    sys.path.insert(0, str(ROOT))
    import torch

    from safe_ops._build import BuildError, build_into, cpu_target, launcher_target, saved_target
    from safe_ops._saved import native

    try:
        build_into(folder, cpu_target())
        if native.IS_SUPPORTED:
            build_into(folder, saved_target())
        if torch.version.cuda:
            build_into(folder, launcher_target())
    except (BuildError, OSError) as error:
        print(f"safe_ops: not prebuilt, so first use will try: {error}", file=sys.stderr)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return PREBUILD


setup(cmdclass={"build_py": BuildWithSources}, distclass=MaybeBinary)
