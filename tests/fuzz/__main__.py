"""Runs one fuzz target under atheris. The corpus and any failing input are kept in build/fuzz/TARGET."""

import argparse
import importlib
import sys
from pathlib import Path

import atheris


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=["events", "chunks"])
    parser.add_argument("--seconds", type=int, default=60, help="how long to search (default 60)")
    parser.add_argument("--replay", type=Path, help="check this one input instead")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    with atheris.instrument_imports(include=["proxy", "h11"]):
        target = importlib.import_module(f"tests.fuzz.{options.target}")
    if options.replay:
        target.check(options.replay.read_bytes())
        return

    folder = Path("build/fuzz", options.target)
    corpus, tokens = folder / "corpus", folder / "tokens"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in token) for token in target.TOKENS)
    tokens.write_text("".join(f'"{token}"\n' for token in escaped))
    flags = {
        "max_total_time": options.seconds,
        "max_len": target.MAX_INPUT_BYTES,
        "len_control": 0,
        "timeout": 20,
        "dict": tokens,
        "artifact_prefix": f"{folder}/",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], *(f"-{name}={value}" for name, value in flags.items()), str(corpus)]
    atheris.Setup(arguments, target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
