"""PaddleFormers' own Llama, with our layers put in through its registries."""

import functools
import importlib.util

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_seqpar as sp
from tests.examples.test_examples import assert_same_training
from tests.ranks import run_on_fresh_ranks

pytestmark = [
    pytest.mark.paddleformers,
    pytest.mark.skipif(not importlib.util.find_spec("paddleformers"), reason="needs paddleformers"),
]
LENGTHS = (5, 12, 7)


def build_llama(mp, sep):
    from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
    from paddleformers.nn.embedding import Embedding
    from paddleformers.nn.linear import Linear
    from paddleformers.transformers.llama.configuration import LlamaConfig
    from paddleformers.transformers.llama.modeling import LlamaForCausalLM

    ALL_ATTENTION_FUNCTIONS.register("seqpar", functools.partial(sp.paddleformers_attention, chunk_size=8))
    Linear.register("sequence_colwise", sp.ColumnSequenceParallelLinear)
    Linear.register("sequence_rowwise", sp.RowSequenceParallelLinear)
    Embedding.register(  # theirs has no CPU kernel
        "vocab_parallel",
        lambda num_embeddings, embedding_dim, **_: sp.VocabParallelEmbedding(num_embeddings, embedding_dim),
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=40, num_hidden_layers=2, use_cache=False, **sizes)
    config.fuse_rms_norm = False  # nor has this
    config._attn_implementation = "seqpar" if mp * sep > 1 else "eager"
    config.recompute_granularity, config.recompute_method, config.recompute_num_layers = "full", "uniform", 1
    config.tensor_model_parallel_size, config.sequence_parallel = mp, mp > 1
    config.max_sequence_length = sum(LENGTHS) // sep
    return LlamaForCausalLM(config)


def train(mp, sep):
    """The losses of three steps, and each weight with its split axis. In one process, all the layers are theirs."""
    from paddleformers.transformers.segment_parallel_utils import split_inputs_sequence_dim

    mesh, rng, losses = sp.init_fleet(mp=mp, sep=sep), np.random.default_rng(0), []
    llama = build_llama(mp, sep)
    axes = [p.split_axis if p.is_distributed else None for p in llama.parameters()]
    for p, axis in zip(llama.parameters(), axes):
        whole = rng.normal(p.ndim == 1, 0.2, [size * mp if n == axis else size for n, size in enumerate(p.shape)])
        p.set_value((whole if axis is None else np.split(whole, mp, axis)[mesh.get_model_parallel_rank()]).astype("f"))
    sp.register_sequence_parallel_allreduce_hooks(llama, 1, True)
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, llama.parameters()))
    for _ in range(3):
        batch = {
            "input_ids": rng.integers(1, 40, (2, 24)),
            "labels": rng.integers(40, size=(2, 24)),
            "position_ids": np.tile(np.concatenate([np.arange(n) for n in LENGTHS]), (2, 1)),
            "attn_mask_startend_row_indices": np.tile(np.repeat(np.cumsum(LENGTHS), LENGTHS), (2, 1)),
        }
        batch = {name: paddle.to_tensor(x) for name, x in batch.items()}
        if mp * sep == 1:
            indices = batch.pop("attn_mask_startend_row_indices").astype("int32")[:, None, :, None]
            loss = llama(**batch, attn_mask_startend_row_indices=indices)[0]
        else:
            batch = split_inputs_sequence_dim(batch) if sep > 1 else batch
            labels = batch.pop("labels")
            loss = sp.chunked_cross_entropy(llama.model(**batch)[0], llama.lm_head.weight, labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses, [(p.numpy(), axis) for p, axis in zip(llama.parameters(), axes)]


@functools.cache
def original():
    return run_on_fresh_ranks(1, train, 1, 1)[0]  # fresh, because importing PaddleFormers patches Paddle


@pytest.mark.parametrize(("mp", "sep"), [(1, 2), (2, 1), (2, 2)])
def test_it_trains_as_in_one_process(mp, sep):
    assert_same_training(run_on_fresh_ranks(mp * sep, train, mp, sep), original(), mp)
