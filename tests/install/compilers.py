"""Compilers for tests of the cache, which need a build but not its minute of work."""

import shlex

from safe_ops._kernels import native
from safe_ops._saved import native as native_engine

NO_COMPILER = {"CXX": None, "PATH": "/nonexistent"}


def stand_in_compiler(folder, before_linking="true", version="1.0"):
    """A compiler that links by copying the real library, and the log of its links."""
    compiler, log = folder / "c++", folder / "links"
    cpu, saved = (
        shlex.quote(module.__file__)
        for module in (native.load_cpu(), native_engine.load()._extension)
    )
    compiler.write_text(f"""#!/bin/sh
[ "$1" = --version ] && exec echo {version}
case "$1" in -print-file-name=* | -dM) exit ;; esac
for output; do :; done
[ "$1" = -shared ] || exec touch "$output"
echo link >> {shlex.quote(str(log))}
{before_linking}
case "$PWD" in */tmp-saved-*) cp {saved} "$output" ;; *) cp {cpu} "$output" ;; esac
""")
    compiler.chmod(0o755)
    log.touch()
    return compiler, log
