"""Loads mutated and oversized checkpoints under a memory cap, and prints the outcomes as JSON.

Usage: python -m tests.checkpoint_mutations DIRECTORY MUTATION_COUNT
"""

import io
import json
import random
import resource
import sys
import time
import zipfile
from collections import Counter
from pathlib import Path

import mlx.core as mx

from mlx_modops import load_torch, nn

MEMORY_CAP_BYTES = 2**29


def repack_archive(content, replacements, compression=zipfile.ZIP_STORED):
    """Replaces records of a `torch.save` archive, with valid CRCs."""
    output = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as source,
        zipfile.ZipFile(output, "w", compression) as target,
    ):
        for name in source.namelist():
            target.writestr(name, replacements.get(name.partition("/")[2], source.read(name)))
    return output.getvalue()


def mutate_bytes(content, generator):
    content = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 5])):
        index, other_index = generator.randrange(len(content)), generator.randrange(len(content))
        replacements = [
            (1, generator.randbytes(1)),
            (1, bytes([content[index] ^ 1 << generator.randrange(8)])),
            (4, b"\xff\xff\xff\x7f"),
            (generator.randrange(4), b""),
            (0, content[other_index : other_index + 16]),
        ]
        length, replacement = generator.choice(replacements)
        content[index : index + length] = replacement
    return bytes(content)


def iterate_mutations(path, count):
    generator, content = random.Random(path.name), path.read_bytes()
    for index in range(count):
        if path.name == "zip.pt" and index % 4:  # else a CRC would stop nearly all
            pickled = zipfile.ZipFile(path).read("zip/data.pkl")
            yield repack_archive(content, {"data.pkl": mutate_bytes(pickled, generator)})
        else:
            yield mutate_bytes(content, generator)


def get_peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (sys.platform == "darwin" or 1024)


def limit_address_space():
    """CUDA reserves address space as it runs, and macOS ignores the limit.

    There only the peak of resident memory is checked.
    """
    if sys.platform == "linux" and not mx.cuda.is_available():
        page_count = int(Path("/proc/self/statm").read_text().split()[0])
        limit = page_count * resource.getpagesize() + MEMORY_CAP_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


def try_loading(path):
    """Any error but a ValueError ends the process."""
    model = nn.Linear(3, 2)
    weight = model.weight
    try:
        load_torch(model, path)
    except ValueError as error:
        message = str(error)
    else:
        return "loaded"
    assert model.weight is weight
    assert message.startswith("load_torch: "), message
    assert len(message) < 2000
    return message


def main():
    directory, mutation_count = Path(sys.argv[1]), int(sys.argv[2])
    valid_paths = sorted((directory / "valid").iterdir())
    assert {try_loading(path) for path in valid_paths} == {"loaded"}
    limit_address_space()
    initial_memory, outcomes, seconds = get_peak_memory(), {}, {}
    for path in (directory / "invalid").iterdir():
        start = time.process_time()
        outcomes[path.name] = try_loading(path)
        seconds[path.name] = time.process_time() - start
    refusal_counts = Counter()
    for path in valid_paths:
        for content in iterate_mutations(path, mutation_count):
            (directory / "mutated").write_bytes(content)
            refusal_counts[path.name] += try_loading(directory / "mutated") != "loaded"
    results = dict(outcomes=outcomes, seconds=seconds, refusal_counts=refusal_counts)
    print(json.dumps(results | dict(memory_growth=get_peak_memory() - initial_memory)))


if __name__ == "__main__":
    main()
