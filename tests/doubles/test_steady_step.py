"""In a steady step: when the host waits for the GPU, and which transfers have no compute beside them."""

import pytest

from paddle_seqpar import Engine, build_model, init_fleet

from ..ranks import run_on_ranks
from ..tiny import tiny
from ..training.support import config_here, layout_name
from ..training.test_layouts import batch_for
from . import pretend_gpu
from .nccl import TRANSFERS
from .pretend import FLASH_OPS

CHUNK, MICRO_BATCHES, FEW, MORE = 4, 2, 2, 3
LLAMA, OFFLOADED = tiny("llama", num_hidden_layers=2), {"recompute": True, "offload": "host"}


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def steady_steps(model, keys):
    """For each number of chunks: the events, and the stalls."""
    with pretend_gpu() as gpu:
        config = config_here(model=model, chunk_size=CHUNK, bf16=True, **keys)
        engine, found = Engine(build_model(config), config), {}
        batches = {chunks: [batch_for(config, chunks * CHUNK)] * MICRO_BATCHES for chunks in (FEW, MORE)}
        if config.stage == "dpo":
            engine.compute_reference(batches[FEW] + batches[MORE])
        for chunks in (FEW, FEW, MORE):
            gpu.events.clear()
            gpu.stalls.clear()
            engine.train_step(batches[chunks])
            found[chunks] = gpu.names(), gpu.stalls.copy()
    return found


@pytest.mark.parametrize(
    ("model", "keys", "layout", "routers"),
    [
        pytest.param(LLAMA, {}, {}, 0, id="plain"),
        pytest.param(LLAMA, OFFLOADED | {"sharding": "stage3"}, {"sep": 2}, 0, id="sep-offload-stage3"),
        pytest.param(tiny("qwen3_next"), OFFLOADED, {}, 1, id="delta rule and experts"),
        slow(LLAMA, OFFLOADED, {"sep": 2}, 0, id="sep-offload"),
        slow(LLAMA, {"sharding": "stage2"}, {"sharding": 2, "sep": 2}, 0, id="stage2"),
        slow(LLAMA, OFFLOADED | {"offload_model": True}, {"sep": 2}, 0, id="offload_model"),
        slow(LLAMA, OFFLOADED, {"pp": 2, "sep": 2}, 0, id="pipeline"),
        slow(tiny("llama", num_hidden_layers=4), {}, {"pp": 4}, 0, id="four stages"),
        slow(LLAMA, {}, {"mp": 2, "sep": 2}, 0, id="mp"),
        slow(LLAMA, {}, {"dp": 2, "sep": 2}, 0, id="dp"),
        slow(tiny("qwen3_next"), OFFLOADED, {"sep": 2}, 1, id="sep-delta rule and experts"),
        slow(LLAMA, {"stage": "dpo", "lora": True}, {"sep": 2}, 0, id="dpo"),
        slow(tiny("bert"), {}, {"sep": 2}, 0, id="bert"),
    ],
)
def test_the_host_waits_only_at_the_end_and_a_further_chunks_transfers_run_beside_compute(model, keys, layout, routers):
    # Under mp, the next op needs what a linear layer's collective gives.
    overlapped = {*TRANSFERS} - ({"all_gather", "reduce_scatter"} if "mp" in layout else set())
    for found in run_on_ranks(steady_steps, model, keys, **layout):
        for chunks, (names, _) in found.items():
            end = max(place for place, name in enumerate(names) if name in FLASH_OPS)
            assert names[:end].count("host_sync") == routers * chunks * MICRO_BATCHES
            assert 1 <= names[end:].count("host_sync") <= 2  # for the losses, and for the gradient's norm
        further = found[MORE][1] - found[FEW][1]
        # No compute follows a stage's last gradients, nor its last states in a pipeline that never fills.
        assert further.pop("send", 0) <= 1 + (layout.get("pp", 1) > MICRO_BATCHES)
        assert not any(further[name] for name in overlapped), further
        # Backward of the embedding, the head's norm and the loss has no product. A pipeline reloads what it sends.
        assert further["reload"] <= 4 * MICRO_BATCHES, further


def collectives_that_stall(layers, keys):
    with pretend_gpu() as gpu:
        config = config_here(model=tiny("llama", num_hidden_layers=layers), chunk_size=CHUNK, bf16=True, **keys)
        engine, batch = Engine(build_model(config), config), batch_for(config, CHUNK)
        engine.train_step(batch)  # from which the order of the fetches is known
        gpu.stalls.clear()
        engine.train_step(batch)
    return gpu.stalls["all_gather"], gpu.stalls["reduce_scatter"]


@pytest.mark.parametrize(
    ("keys", "layout"),
    [
        ({"sharding": "stage3"}, {"sharding": 2, "sep": 2}),
        slow({"sharding": "stage3"}, {"sharding": 2}),
        slow(OFFLOADED | {"offload_model": True}, {"sep": 2}),
    ],
    ids=layout_name,
)
def test_a_further_blocks_weights_and_gradients_travel_beside_compute(keys, layout):
    few, more = (run_on_ranks(collectives_that_stall, layers, keys, **layout) for layers in (FEW, MORE))
    assert few == more and all(few[0])  # those at the two ends of the model have nothing to run beside


@pytest.mark.slow
def test_a_third_step_pins_nothing():
    init_fleet()
    with pretend_gpu() as gpu:
        config = config_here(model=LLAMA, chunk_size=CHUNK, offload_model=True, **OFFLOADED)
        engine, pins = Engine(build_model(config), config), []
        for _ in range(3):  # the second is the first that holds the optimizer's state
            gpu.events.clear()
            engine.train_step([batch_for(config, MORE * CHUNK)] * MICRO_BATCHES)
            pins.append(gpu.count("pin"))
    assert pins[0] and not pins[2]
