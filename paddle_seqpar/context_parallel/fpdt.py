"""The chunk loop of FPDT: token-wise work, exchange, attention, exchange, token-wise work.

Each exchange starts a step before its result is needed, so that it can run beside the attention of another chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from ..distributed import Pending
from ..errors import UsageError
from ..kernels import cast, narrow
from ..offload import Store, open_store
from ..planning.schedule import Chunk, Step, Tile, make_schedule
from ..sequence_parallel.pieces import Assembly
from ..streaming.job import Job
from ..streaming.lookahead import Deferred, fetched_ahead, started_ahead
from ..streaming.operands import Operand
from ..streaming.piecewise import Passthrough, Piecewise
from ..streaming.stand_ins import hand_over
from .problem import Problem, TokenWise
from .route import TOKENS, Route
from .shelf import Shelf
from .tape import Record, running_tape
from .tiles import TileAttention

Offload = str | Store | None
Tiles = Pending[list[list[Tensor]]]


def attend(
    problem: Problem, functions: Sequence[Callable[..., Any]] = (), offload: Offload = None, recompute: bool = False
) -> list[Tensor]:
    """The result of each stream that has queries. `functions` own the parameters that the streams use.

    With `recompute`, only the operands and attention's output and log-sum-exp are kept for backward.
    """
    return _Fpdt(problem, functions, offload, recompute).run()


class _Fpdt(Job):
    def __init__(
        self, problem: Problem, functions: Sequence[Callable[..., Any]], offload: Offload, recompute: bool
    ) -> None:
        tape = running_tape()
        self._recording_on = tape if tape and tape.recording else None
        record = tape.next_record() if tape and not tape.recording else None
        store = tape.store if tape and offload is None else open_store(offload)
        operands = [x for stream in problem.streams for x in (*stream.operands, *stream.after_operands)]
        operands += [] if problem.bias is None else [problem.bias]
        super().__init__(functions, list({id(x): x for x in operands}.values()), store, recompute or bool(record))
        self._replays = record is not None
        self._dtype: paddle.dtype | None
        self._shelf, self.conditions, self._dtype = record or (Shelf(store), self.conditions, None)
        self._keeps_results = self.differentiable or self._recording_on is not None

        self._batch, self._bias = problem.batch, problem.bias
        self._layouts = [stream.layout for stream in problem.streams]
        self._roles = [problem.roles(number) for number in range(len(problem.streams))]
        self._routes = [Route(layout, problem.heads, problem.head_dim) for layout in self._layouts]
        self._before = [self._stage(f"before {n}", s.before, s.operands) for n, s in enumerate(problem.streams)]
        self._after = [self._stage(f"after {n}", s.after, s.after_operands) for n, s in enumerate(problem.streams)]
        self._schedule = make_schedule([layout.token_order for layout in self._layouts], problem.masks)
        own_heads = self._routes[0].own_heads
        self._has_heads = own_heads.queries.size > 0
        self._tiles = TileAttention(problem, own_heads, self._schedule, self._shelf, self.conditions)
        if self._dtype is not None:
            self._tiles.choose_kernel(self._dtype)
        self._result_pieces = {
            number: stream.layout.pieces if stream.after else stream.layout.token_order.pieces
            for number, stream in enumerate(problem.streams)
            if "q" in self._roles[number]
        }

    def _stage(self, name: str, function: TokenWise | None, operands: Sequence[Operand]) -> Passthrough:
        return Passthrough(operands) if function is None else Piecewise(self, name, function, operands)

    def forward(self) -> list[Tensor]:
        results = {stream: Assembly(TOKENS, pieces) for stream, pieces in self._result_pieces.items()}
        for chunk, out in self._recorded_outputs() if self._replays else self._outputs():
            results[chunk.stream].add(chunk.number, *self._after[chunk.stream].forward(chunk.number, out))
        if self._recording_on is not None:
            self._recording_on.records.append(Record(self._shelf, self.conditions, self._dtype))
        return [result.take() for result in results.values()]

    def _outputs(self) -> Iterator[tuple[Chunk, Tensor]]:
        steps = self._schedule.forward
        for step, returning in zip(steps, started_ahead(steps, partial(self._attend, self._arrivals(steps)))):
            (out,) = returning.wait()
            if self._keeps_results:
                self._shelf.put("out", step.chunk, [out])
            yield step.chunk, out

    def _recorded_outputs(self) -> Iterator[tuple[Chunk, Tensor]]:
        chunks = [step.chunk for step in self._schedule.forward]
        for chunk in fetched_ahead(chunks, partial(self._shelf.prefetch, ["out"])):
            yield chunk, self._shelf.get("out", chunk)[0]

    def _attend(self, arrivals: Iterator[Tiles], step: Step) -> Pending[list[Tensor]]:
        self._shelve(step, arrivals)
        rows = step.rows if self._has_heads else ()
        outs = [[self._tiles.forward(row, self.keeps_graphs, self._keeps_results)] for row in rows]
        for tile in (tile for chunk in step.retire for tile in self._tiles_of(chunk) if not self.keeps_graphs):
            self._shelf.free(["kv"], tile)
        return self._routes[step.chunk.stream].to_tokens(step.chunk.number, outs, "q", self._batch, self._dtype)

    def backward(self, grads: Sequence[Tensor]) -> None:
        steps = self._schedule.backward
        arrivals = None if self.keeps_graphs else self._arrivals(steps)
        send = partial(self._send_output_grad, dict(zip(self._result_pieces, grads)))
        chunks = fetched_ahead([step.chunk for step in steps], self._prefetch_output)
        leaving = Deferred()
        for step, incoming in zip(steps, started_ahead(chunks, send)):
            if arrivals is not None:
                self._shelve(step, arrivals)
            for row, (out, dout) in zip(step.rows, incoming.wait()):
                self._tiles.backward(row, out, dout, retires=step.chunk in step.retire)
            for chunk in fetched_ahead(step.retire, self._prefetch_grads):
                leaving.push(partial(self._finish_grads, chunk, self._send_grads(chunk)))
        leaving.flush()
        if self._bias is not None and not self._bias.stop_gradient:
            hand_over(self.stand_ins.of(self._bias), self._tiles.bias_grad)

    def _arrivals(self, steps: Sequence[Step]) -> Iterator[Tiles]:
        chunks = [chunk for step in steps for chunk in step.arrive]
        return started_ahead(fetched_ahead(chunks, self._prefetch_inputs), self._send_inputs)

    def _prefetch_inputs(self, chunk: Chunk) -> None:
        self._before[chunk.stream].prefetch(chunk.number)

    def _send_inputs(self, chunk: Chunk) -> Tiles:
        route, roles = self._routes[chunk.stream], self._roles[chunk.stream]
        tensors = self._before[chunk.stream].forward(chunk.number)
        shapes = [route.shape(self._batch, chunk.number, role) for role in roles]
        if [list(x.shape) for x in tensors] != shapes:
            raise UsageError(
                f"the projection must return {', '.join(roles)} of shapes {shapes}, as [batch, tokens, heads, "
                f"head_dim]; it returned {[list(x.shape) for x in tensors]}"
            )
        if self._dtype is None:
            self._dtype = tensors[-1].dtype
            self._tiles.choose_kernel(self._dtype)
        return route.to_heads(chunk.number, [cast(x.detach(), self._dtype) for x in tensors], roles)

    def _shelve(self, step: Step, arrivals: Iterator[Tiles]) -> None:
        for chunk, arriving in zip(step.arrive, arrivals):
            roles = self._roles[chunk.stream]
            for tile, tensors in zip(self._tiles_of(chunk), arriving.wait()):
                if "q" in roles:
                    self._shelf.put("q", tile, tensors[:1], needed_now=chunk == step.chunk)
                if "k" in roles:
                    self._shelf.put("kv", tile, tensors[-2:])

    def _prefetch_output(self, chunk: Chunk) -> None:
        self._shelf.prefetch(["out"], chunk)
        self._after[chunk.stream].prefetch(chunk.number)

    def _send_output_grad(self, grads: dict[int, Tensor], chunk: Chunk) -> Tiles:
        (out,) = self._shelf.take("out", chunk)
        grad = narrow(grads[chunk.stream], TOKENS, self._result_pieces[chunk.stream][chunk.number])
        (dout,) = self._after[chunk.stream].backward(chunk.number, [grad], out)
        return self._routes[chunk.stream].to_heads(chunk.number, [out, cast(dout, out.dtype)], "qq")

    def _prefetch_grads(self, chunk: Chunk) -> None:
        for tile in self._tiles_of(chunk):
            self._shelf.prefetch(["dq", "dkv"], tile)

    def _send_grads(self, chunk: Chunk) -> Pending[list[Tensor]]:
        route, roles = self._routes[chunk.stream], self._roles[chunk.stream]
        # The parts of a key/value head's gradient that several ranks made are summed before they are rounded.
        dtype = paddle.float32 if route.shares_keys and self._dtype != paddle.float64 else self._dtype
        tiles = [
            self._shelf.take("dq", tile)
            + (self._tiles.take_key_grads(tile, self._batch, dtype) if "k" in roles else [])
            for tile in (self._tiles_of(chunk) if self._has_heads else ())
        ]
        self._prefetch_inputs(chunk)
        return route.to_tokens(chunk.number, tiles, roles, self._batch, dtype)

    def _finish_grads(self, chunk: Chunk, returning: Pending[list[Tensor]]) -> None:
        self._before[chunk.stream].backward(chunk.number, returning.wait())
        self._before[chunk.stream].free(chunk.number)

    def _tiles_of(self, chunk: Chunk) -> list[Tile]:
        return [Tile(chunk, span) for span in self._layouts[chunk.stream].token_order.spans(chunk.number)]
