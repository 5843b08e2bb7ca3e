"""What the fork server imports once, so that no rank has to. Importing the package patches nothing."""

import gc

import paddle.distributed.fleet.meta_parallel  # noqa: F401

import paddle_seqpar

for name in paddle_seqpar.__all__:
    getattr(paddle_seqpar, name)
gc.freeze()  # or each rank's collector would walk, and so copy, all that it shares with the server
