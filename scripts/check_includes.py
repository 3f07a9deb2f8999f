"""Checks what each folder's files include. docs/architecture.md explains the rule."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include those in earlier layers, and none in its own layer but itself.
LAYERS = [
    ["include"],
    ["base"],
    ["tensor", "telemetry"],
    ["formats"],
    ["devices"],
    ["proto"],
    ["dataplane", "control"],
    ["runtime"],
    ["graph"],
    ["jobs"],
    ["worker"],
    ["api"],
    ["perf"],
    ["cli", "python"],
    ["tests"],
]
LAYER_OF = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}
# Examples show what users can do, so they see only the public headers.
LAYER_OF["examples"] = LAYER_OF["base"]

# Where each library's headers may be included, besides tests/ and perf/.
LIBRARIES = {
    r"grpc(pp|\+\+)?/|proto/.*\.grpc\.pb\.h": ["control/"],
    r"hwy/": ["tensor/kernels/"],
    r"lzma|zstd": ["tensor/"],
    r"sqlite3|event2/": ["control/"],
    r"openssl/": ["control/", "dataplane/backends/socket/"],
    r"prometheus/": ["telemetry/"],
    r"uc[mpst]/|dataplane/backends/ucx/": ["dataplane/backends/ucx/"],
    r"infiniband/|rdma/": ["dataplane/"],
    r"cuda[._/]|nvml": ["devices/cuda/"],
    r"google/protobuf/": [
        f"{folder}/" for folder, depth in LAYER_OF.items() if depth >= LAYER_OF["proto"]
    ],
    r"nlohmann/": ["formats/", "control/", "cli/"],
    r"nanobind/": ["python/"],
    r"CLI/": ["cli/"],
    r"g(test|mock)/": [],
}


def complaints(path: str, header: str) -> Iterator[str]:
    folder = path.split("/")[0]
    target = header.split("/")[0]
    target = "include" if target == "tensorferry" else target
    if ".." in header.split("/"):
        yield "name headers from the top of the project"
    if folder not in LAYER_OF:
        yield f"{folder}/ has no place in the layers"
    elif target != folder and LAYER_OF.get(target, -1) >= LAYER_OF[folder]:
        yield f"{folder}/ may not include {target}/"
    for pattern, places in LIBRARIES.items():
        if re.match(pattern, header) and not path.startswith((*places, "tests/", "perf/")):
            yield f"that library is not for {folder}/"


def main(paths: list[str]) -> int:
    problems = [
        f"{path}:{number}: {match[1]}: {complaint}"
        for path in paths
        for number, line in enumerate(Path(path).read_text().splitlines(), 1)
        if (match := re.match(r'\s*#\s*include\s*["<](.+?)[">]', line))
        for complaint in complaints(path, match[1])
    ]
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
