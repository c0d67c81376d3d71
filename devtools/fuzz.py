"""Loads and runs seeded mutations of the models in tests/cases/. Each must give a result or an OnnxError."""

import argparse
import math
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import onnx
from google.protobuf.descriptor import FieldDescriptor
from support.cases import KINDS, read_tensors

import onnxops
from devtools.workers import run_jobs
from onnxops.system import limits

# How far a mutant is taken. A container is a saved compiled model, and is itself what gets mutated.
TARGETS = ("load", "walk", "compiled", "container")
MEMORY, SECONDS = 4 << 30, 60  # for one mutant
INTEGERS = [0, 1, -1, 2, -2, 3, 5, 7, 8, 10, 16, 17, 22, 64, -100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, math.inf, -math.inf, math.nan]
TEXTS = ["", "..", "../model.onnx", '*/ "\\\n\x1b[2J', "ai.onnx", "com.microsoft", "SAME_UPPER", "x" * 300]
OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randrange(len(data) + 1)
        end, other = start + rng.choice([1, 2, 8, 64]), rng.randrange(len(data) + 1)
        match rng.randrange(10):
            case 0:
                del data[start:]
            case 1:
                del data[start:end]
            case 2:
                data[start:start] = data[other : other + end - start]
            case 3:
                data[start:end] = rng.choice([rng.randbytes(end - start), b"\xff" * (end - start)])
            case _:
                data[start : start + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
    return bytes(data)


def slots(message):
    """Every field that is set, at any depth, as (message, field)."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if hasattr(value, "append") else [value]:
                yield from slots(inner)


def new_value(field, old, texts, rng):
    if field.type == FieldDescriptor.TYPE_STRING:
        return rng.choice(OPS if field.name == "op_type" else texts)
    if field.type == FieldDescriptor.TYPE_BYTES:
        return mutate_bytes(old, rng)
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    return rng.choice([old + 1, old - 1, rng.choice(INTEGERS), rng.choice(INTEGERS)])


def mutate_field(model, rng):
    """Changes one field, and leaves a valid protobuf. Each kind of field is as likely, however often it occurs."""
    found = list(slots(model))
    texts = TEXTS + [name for message, _ in found if isinstance(message, onnx.NodeProto) for name in message.output]
    name = rng.choice(sorted({field.full_name for _, field in found}))
    message, field = rng.choice([slot for slot in found if slot[1].full_name == name])
    value = getattr(message, field.name)
    if not hasattr(value, "append"):
        if field.message_type or rng.random() < 0.15:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, new_value(field, value, texts, rng))
        return
    index, action = rng.randrange(len(value)), rng.randrange(3 if field.message_type else 6)
    if action == 0:
        del value[index]
    elif action == 1:
        value.append(value[index])
    elif action == 2:
        value.reverse()
    else:
        value[index] = new_value(field, value[index], texts, rng)


def mutate_model(data, rng):
    if rng.random() < 0.3:
        return mutate_bytes(data, rng)
    model = onnx.ModelProto.FromString(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        with suppress(ValueError, IndexError):  # the number does not fit the field, or no field is left
            mutate_field(model, rng)
    return model.SerializeToString()


def read_feeds(kind):
    return read_tensors(kind, "test_data_set_0/input_*.pb")


@cache
def container(kind):
    with tempfile.TemporaryDirectory() as folder:
        onnxops.load(kind / "model.onnx").compile(read_feeds(kind)).save(Path(folder, "saved"))
        return Path(folder, "saved").read_bytes()


def try_mutant(seed, target):
    """Returns "result" or the name of an OnnxError; for anything else, a traceback."""
    rng = random.Random(seed)
    kind = rng.choice(KINDS)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(kind, folder, ignore=shutil.ignore_patterns("test_data_set_*"), dirs_exist_ok=True)
        path = Path(folder, "model.onnx")
        try:
            if target == "container":
                path.write_bytes(mutate_bytes(container(kind), rng))
                run = onnxops.load_compiled(path)
            else:
                path.write_bytes(mutate_model(path.read_bytes(), rng))
                run = onnxops.load(path, jit=target == "compiled")
            if target != "load":
                run.arrays({name: array for name, array in read_feeds(kind).items() if name in run.inputs})
            return "result"
        except onnxops.OnnxError as error:
            return type(error).__name__
        except Exception:
            return f"from {kind.name}\n{traceback.format_exc(-4)}"


def fuzz(seeds, targets, workers=1):
    """Counts the outcomes, and prints each that is a fault."""
    jobs, counts = [(seed, targets[seed % len(targets)]) for seed in seeds], Counter()
    for (seed, target), outcome in zip(jobs, run_jobs(try_mutant, jobs, workers, SECONDS, MEMORY)):
        acceptable = isinstance(outcome, str) and "\n" not in outcome
        counts[outcome if acceptable else "fault"] += 1
        if not acceptable:
            print(f"--start {seed} --count 1 --path {target}: {outcome}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--path", choices=TARGETS, action="append", help="default: each in turn")
    parser.add_argument("--workers", type=int, default=limits.cpu_count())
    args = parser.parse_args()
    counts = fuzz(range(args.start, args.start + args.count), args.path or TARGETS, args.workers)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.most_common()))
    return 1 if counts["fault"] else 0


if __name__ == "__main__":
    sys.exit(main())
