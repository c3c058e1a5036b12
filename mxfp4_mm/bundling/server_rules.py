"""What the leaderboard's server demands of a file. Nothing here contacts it."""

import ast
import base64
import itertools
import json
import re
import subprocess
import sys
import zlib
from importlib.util import find_spec

from mxfp4_mm.errors import UnsupportedError

LEADERBOARD, GPU = "amd-mxfp4-mm", "MI355X"
HEADER = (f"#!POPCORN leaderboard {LEADERBOARD}", f"#!POPCORN gpu {GPU}")
MAX_BYTES = 1_000_000
# All sources travel in a field of 65,535 characters, of which the harness takes about 9,600.
MAX_PACKED = 65_535 - 9_600


def packed_size(source: str) -> int:
    return len(base64.b64encode(zlib.compress(json.dumps({"submission.py": source}).encode())))


def _kernelguard_objection(source: str) -> str | None:
    if find_spec("kernelguard") is None:
        raise UnsupportedError("kernelguard, the server's filter, is not installed")
    command = [sys.executable, "-P", "-X", "utf8", "-m", "kernelguard", "--api-mode"]
    done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise UnsupportedError(f"kernelguard failed: {done.stderr.strip()}")
    verdict = json.loads(done.stdout)
    patterns = [match["pattern"] for match in verdict["matched_patterns"]]
    return f"kernelguard filters it: {', '.join(patterns)}" if verdict["should_filter"] else None


def _code_faults(source: str) -> list[str]:
    try:
        tree = ast.parse(source, feature_version=(3, 12))
    except (SyntaxError, ValueError, RecursionError) as error:
        return [f"it is not valid Python: {error}"]
    faults = []
    if not re.search(r"\bcustom_kernel\b", source):
        faults.append("it does not define custom_kernel")
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node.value == "__main__":
            faults.append(f"line {node.lineno} has a __main__ block, which the server would run")
        elif isinstance(node, ast.Import | ast.ImportFrom) and re.search(
            r"\bmxfp4_mm\b", ast.unparse(node)
        ):
            faults.append(f"line {node.lineno} imports mxfp4_mm, which the server lacks")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "exec":
            faults.append(f"line {node.lineno} calls exec, but Triton needs source in the file")
    return faults


def cautions(source: str) -> list[str]:
    """Why the server could not run `source` as it stands, though it would take the file."""
    faults = _code_faults(source)
    leading = itertools.takewhile(lambda line: line.startswith("#"), source.splitlines())
    if sorted(line.strip() for line in leading if line.startswith("#!POPCORN")) != sorted(HEADER):
        faults.append(f"its leading comments should hold {' and '.join(HEADER)}, once each")
    return faults


def refusals(source: str) -> list[str]:
    """Each reason for which the server would refuse `source`."""
    if (size := len(source.encode())) > MAX_BYTES:
        return [f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}"]
    faults = []
    if (size := packed_size(source)) > MAX_PACKED:
        faults.append(f"it packs to {size:,} characters, and the limit is about {MAX_PACKED:,}")
    faults += [
        f'line {number} contains "stream": {line.strip()[:60]}'
        for number, line in enumerate(source.splitlines(), start=1)
        if "stream" in line.lower()
    ][:5]
    objection = _kernelguard_objection(source)
    return [*faults, objection] if objection else faults


def broken_rules(source: str) -> list[str]:
    return refusals(source) + cautions(source)
