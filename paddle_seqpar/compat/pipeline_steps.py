"""Fleet's 1F1B schedule, for steps that differ in their number of micro-batches and micro-batches in their length."""

from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, PipelineParallel
from paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication import P2pHelper


def one_f_one_b(layer: PipelineLayer) -> PipelineParallel:
    """Under a strategy of its own, as fleet's may have been made for another kind of model."""
    strategy = fleet.DistributedStrategy()
    # A partial send takes one slice from each mp rank, but here those hold different tokens.
    strategy.pipeline_configs = {"enable_partial_send_recv": False}
    strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False  # Gloo lacks it
    strategy.hybrid_configs["pp_configs"].delay_scale_loss = True  # so the loss is not divided by the micro-batches
    return PipelineParallel(layer, fleet.get_hybrid_communicate_group(), strategy)


def start_step(schedule: PipelineParallel, micro_batches: int) -> None:
    """Fleet fixes the count once and for all, and keeps a record of every shape that it has ever sent."""
    schedule.accumulate_steps = micro_batches
    schedule._init_user_hooks()
    schedule._p2p_helper = P2pHelper(use_cache=False, dynamic_shape=True)
