from __future__ import annotations

from argparse import ArgumentParser, Namespace

from pydantic import ByteSize, TypeAdapter

from ...config.schema import Config
from ..display import print_result
from ..failures import interrupted_by_sigterm
from ..ranks import launched_rank


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--export_dir", metavar="DIR", required=True, help="the folder to make")
    parser.add_argument(
        "--export_dtype",
        type=str.lower,
        choices=("float32", "bfloat16", "float16"),
        help="of the exported weights; default: what the config trains in",
    )
    parser.add_argument(
        "--max_shard_size", metavar="SIZE", type=size, default="2GB", help="of a weight file; default: %(default)s"
    )
    parser.add_argument(
        "--merge_lora",
        metavar="BOOL",
        type=true_or_false,
        nargs="?",
        const=True,
        default=True,
        help="true, the default: add LoRA's adapters into the weights; false: write them alone, for peft",
    )
    parser.add_argument("--overwrite_export_dir", action="store_true", help="replace an earlier export in that folder")


def size(text: str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(text))


def true_or_false(text: str) -> bool:
    return TypeAdapter(bool).validate_python(text)


def run(config: Config, options: Namespace) -> None:
    from ...checkpoint.exporting import export

    if launched_rank() != 0:
        return
    with interrupted_by_sigterm():
        export(
            config,
            options.export_dir,
            dtype=options.export_dtype,
            max_shard_size=options.max_shard_size,
            overwrite=options.overwrite_export_dir,
            merge_lora=options.merge_lora,
        )
    print_result(options.export_dir)
