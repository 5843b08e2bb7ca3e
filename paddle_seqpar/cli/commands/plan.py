from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from ...config.schema import Config
from ...errors import UsageError
from ...planning.costs import Run
from ...planning.memory import estimate_memory
from ...planning.search import USABLE_SHARE, longest_runs
from ...requirements import has_gpu_build
from ..display import print_result

MOST_DEVICES = 4096
_ROWS_PER_SETTING = 3


def add_options(parser: ArgumentParser) -> None:
    size = _parsed(ByteSize, Field(ge=2**20), "a size such as 80GiB")
    parser.add_argument(
        "--device",
        type=lambda text: text.lower().replace("gpu", "cuda"),
        choices=("cpu", "cuda"),
        help="the kind of device; default: cuda with --devices or with Paddle's GPU build, else cpu",
    )
    parser.add_argument(
        "--devices",
        metavar="N",
        type=_parsed(int, Field(ge=1, le=MOST_DEVICES), f"a number from 1 to {MOST_DEVICES}"),
        help="with --memory: search for the longest sequences that fit N devices",
    )
    parser.add_argument("--memory", metavar="SIZE", type=size, help="one device's memory, such as 80GiB")
    parser.add_argument(
        "--host_memory",
        metavar="SIZE",
        type=size,
        default="240GiB",
        help="the host memory that each device may offload to, in the search; default: %(default)s",
    )


def run(config: Config, options: Namespace) -> None:
    if options.devices and not options.memory:
        raise UsageError("--devices needs --memory, the size of one device, such as 80GiB")
    device = options.device or ("cuda" if options.devices or has_gpu_build() else "cpu")
    planned = Run(config, config.architecture, device)
    print_result(_search(planned, options) if options.devices else _describe(planned, options.memory))


def _describe(planned: Run, available: int | None) -> str:
    config, memory = planned.config, estimate_memory(planned)
    rows = [(name, _bytes(size)) for name, size in memory._asdict().items() if name != "offloaded"]
    rows += [("peak", _bytes(memory.total)), ("offloaded", _bytes(memory.offloaded))]
    flops = {**planned.flops, "total": sum(planned.flops.values())}
    parts = [
        f"{config.max_seq_len:,} tokens on {config.world_size} x {planned.device}: sep {planned.sep}, mp {planned.mp}, "
        f"pp {planned.pp}, chunks of {planned.chunk_size:,}, recompute {str(config.recompute).lower()}, "
        f"offload {config.offload}",
        _table(("Memory per rank", ""), rows),
        _table(("Traffic per rank and step", ""), [(name, _bytes(size)) for name, size in planned.traffic.items()]),
        _table(("FLOPs per rank and step", ""), [(name, f"{count:.2e}") for name, count in flops.items()]),
    ]
    if available:
        verdict = "fits in" if memory.total <= USABLE_SHARE * available else "does not fit in"
        parts.append(f"The peak {verdict} {USABLE_SHARE:.0%} of {_bytes(available)}.")
    return "\n\n".join(parts)


def _search(start: Run, options: Namespace) -> str:
    found = longest_runs(start, options.devices, options.memory, options.host_memory)
    devices = f"{options.devices} x {start.device} of {_bytes(options.memory)}"
    if not found:
        advice = "use more devices" + ("" if start.stored == 2 else ", or bf16: true")
        raise UsageError(f"no layout fits this model on {devices}, even at 1,024 tokens; {advice}")
    by_setting: dict[tuple[bool, str], list[Run]] = {}
    for each in found:
        by_setting.setdefault((each.config.recompute, each.config.offload), []).append(each)
    rows = [_row(each) for runs in by_setting.values() for each in runs[:_ROWS_PER_SETTING]]
    heading = ("max_seq_len", "sep", "mp", "pp", "chunk", "recompute", "offload", "peak", "offloaded")
    flags = " ".join(
        f"--{key} {str(getattr(found[0].config, key)).lower()}"
        for key in (
            "max_seq_len",
            "sep_parallel_size",
            "tensor_model_parallel_size",
            "pipeline_model_parallel_size",
            "recompute",
            "offload",
            "gradient_accumulation_steps",
            "sharding_parallel_size",
            "data_parallel_size",
        )
        if key == "max_seq_len" or getattr(found[0].config, key) != getattr(start.config, key)
    )
    title = f"The longest sequences that fit in {USABLE_SHARE:.0%} of {devices}"
    if any(offload == "host" for _, offload in by_setting):
        title += f", offloading at most {_bytes(options.host_memory)} each to the host"
    return "\n\n".join([title, _table(heading, rows), f"For the longest: {flags}"])


def _row(planned: Run) -> list[str]:
    config, memory = planned.config, estimate_memory(planned)
    numbers = (config.max_seq_len, planned.sep, planned.mp, planned.pp, planned.chunk_size)
    settings = (str(config.recompute).lower(), config.offload)
    return [*(f"{number:,}" for number in numbers), *settings, _bytes(memory.total), _bytes(memory.offloaded)]


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(name, justify="right" if index else "left") for index, name in enumerate(heading))
    table, console = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False), Console(width=120, color_system=None)
    for row in rows:
        table.add_row(*row)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _bytes(size: float) -> str:
    return ByteSize(size).human_readable(separator=" ")


def _parsed(kind: type, limits: Any, expected: str) -> Callable[[str], int]:
    checked: Any = Annotated[kind, limits]

    def parse(text: str) -> int:
        try:
            return TypeAdapter(checked).validate_python(text)
        except ValidationError:
            raise ArgumentTypeError(f"got {text!r}, but needs {expected}") from None

    return parse
