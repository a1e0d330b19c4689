"""Compilers for tests of the cache, which need a build but not its minute of work."""

import shlex

from safe_ops._kernels import native

NO_COMPILER = {"CXX": None, "PATH": "/nonexistent"}


def stand_in_compiler(folder, before_linking="true"):
    """A compiler that links by copying the real library, and the log of its links."""
    compiler, log = folder / "c++", folder / "links"
    library = shlex.quote(native.load_cpu().__file__)
    compiler.write_text(f"""#!/bin/sh
for output; do :; done
[ "$1" = -shared ] || exec touch "$output"
echo link >> {shlex.quote(str(log))}
{before_linking}
cp {library} "$output"
""")
    compiler.chmod(0o755)
    log.touch()
    return compiler, log
