"""The weights that a checkpoint relies on and does not hold. A few numbers from each say whether a model has them."""

from __future__ import annotations

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import distributed
from ..checkpoint.adapters import Adapter, check_same_adapters, check_same_base, matrix_names, stored_adapters
from ..checkpoint.manifest import SAMPLED_ELEMENTS, Adapters, Manifest, WeightSamples
from ..distributed import Mesh
from ..distributed.sharding import kept_rows
from ..kernels import precise
from ..models import placement
from ..models.lora import adapters_of, attach_adapters
from ..models.transformer import Transformer


def sample_weights(parameters: Mapping[str, Tensor], mesh: Mesh) -> WeightSamples:
    """Every rank calls it with the parameters that it holds, and gets the samples of all."""
    own = {}
    for name, parameter in parameters.items() if mesh.dp.rank == 0 else ():
        if parameter.is_floating_point() and parameter.size and placement(parameter).start == 0:
            rows, values = next(kept_rows(parameter), (None, None))
            if rows is not None and values is not None and rows.start == 0:
                count = min(SAMPLED_ELEMENTS, parameter.shape[-1] if parameter.ndim else 1)
                first = precise(values.detach().flatten()[:count]).numpy()
                own[name] = np.nan_to_num(first).tolist(), paddle.finfo(parameter.dtype).eps
    found = {name: each for part in distributed.gather_json(own, mesh.world)[::-1] for name, each in part.items()}
    precision = max((eps for _, eps in found.values()), default=0.0)
    return WeightSamples(precision=precision, values={name: values for name, (values, _) in found.items()})


def describe_adapters(model: Any, trained: Container[str], mesh: Mesh) -> Adapters | None:
    """For a model with adapters, whose checkpoint leaves out the other parameters unless they are `trained`."""
    if not (adapters := _all_adapters(model, mesh)):
        return None
    matrices, origin = matrix_names(adapters), model.origin if isinstance(model, Transformer) else None
    base = {name: p for name, p in model.named_parameters() if name not in matrices and name not in trained}
    return Adapters(
        base_model=origin.base_model if origin else None,
        seed=origin.seed if origin else None,
        base_weights=sample_weights(base, mesh),
        alphas={name: adapter.alpha for name, adapter in adapters.items()},
    )


def match_adapters(path: Path, manifest: Manifest, model: Any, mesh: Mesh, may_attach: bool) -> None:
    """Checks that the model has the checkpoint's adapters and their base weights."""
    saved, ours = stored_adapters(path, manifest), _all_adapters(model, mesh)
    attaches = may_attach and not ours
    if not attaches:
        check_same_adapters(path, saved, ours)
    if manifest.adapters is None:
        return
    base = manifest.adapters.base_weights.values
    check_same_base(
        path, manifest.adapters, sample_weights({n: p for n, p in model.named_parameters() if n in base}, mesh)
    )
    if attaches:
        attach_adapters(model, saved, dropout=0.0)


def _all_adapters(model: Any, mesh: Mesh) -> dict[str, Adapter]:
    stages = distributed.gather_json(adapters_of(model), mesh.pp)
    return {name: Adapter(*adapter) for stage in stages for name, adapter in stage.items()}
