"""Train a LoRA adapter, or with --quant nf4 a QLoRA one. If it is stopped, the same command goes on from there."""

import argparse

from samesay.cli import flags, processes, terminal
from samesay.compilation import keep_compilations
from samesay.lab.datasets import DATA_FORMATS
from samesay.lab.finetuning import Training, finetune

_FLAGS = {
    "rank": (int, "of the adapter"),
    "alpha": (float, "its scale is this over the rank (default: twice the rank)"),
    "targets": (lambda text: text.split(","), "to adapt, as in q_proj,experts (default: all but experts and routers)"),
    "learning_rate": (float, "at its peak"),
    "weight_decay": (float, "AdamW's"),
    "dropout": (float, "after the embedding and each branch of a block"),
    "epochs": (int, "passes over the data (default: 1)"),
    "steps": (int, "how many to take, instead"),
    "batch_size": (int, "examples in a batch, over all replicas"),
    "accumulation": (int, "how many batches make a step"),
    "max_length": (int, "the most tokens in an example"),
    "seed": (int, "default: a new one, which is kept"),
    "save_every": (int, "steps between checkpoints"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", help='rows with "text", "messages", or "prompt" and "completion"; the output of batch; or a .txt file'
    )
    parser.add_argument("out", help="a folder or a gs:// URL for the adapter and the run's checkpoints")
    parser.add_argument("--held-out", metavar="FILE", help="more data, on which to report the loss before and after")
    parser.add_argument("--format", choices=DATA_FORMATS, help="of both files (default: as each one's name says)")
    parser.add_argument("--encoding", help="of both, as in cp1252 (default: UTF-8, or as a byte-order mark says)")
    parser.add_argument(
        "--mesh",
        type=processes.MeshShape.read,
        metavar="DEVICES",
        help="shard the model over this many devices; 2x4 shares each step between two copies on four each",
    )
    parser.add_argument("--quant", help="nf4, int4 or int8 keeps the frozen model in that format")
    flags.add_model(parser, formats=False)
    group = parser.add_argument_group("training")
    for name, (kind, meaning) in _FLAGS.items():
        default = "" if getattr(Training, name) is None else f" (default: {getattr(Training, name)})"
        group.add_argument(flags.flag_of(name), type=kind, help=meaning + default)  # type: ignore[arg-type]


def run(options: argparse.Namespace) -> int:
    training = Training(**flags.given(options, Training))
    keep_compilations()
    others = {name: getattr(options, name) for name in ("held_out", "quant", "revision", "dtype", "format", "encoding")}
    others["mesh"] = options.mesh and processes.mesh_of(options.mesh)
    trained = finetune(flags.model_name(options), options.data, options.out, training, **others)
    if trained.loss_after is not None:
        print(f"Held-out loss: {trained.loss_before:.4f} before, {trained.loss_after:.4f} after")
    terminal.note(f"Wrote {options.out} after {trained.steps} steps, with seed {trained.seed}. Use it with --adapter.")
    return 0
