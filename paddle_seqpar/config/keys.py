"""Every config key, by group: its type, its default and the line that `--help` shows."""

from __future__ import annotations

import codecs
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from ..values import (
    Count,
    Fraction,
    Integer,
    LowerCase,
    NameOrPath,
    Natural,
    NonNegative,
    Positive,
    Settings,
    UserPath,
    as_list,
    at_most,
    canonical_keys,
    comma_list,
    expand_path,
    lower_case,
    validate,
)

ALIASES = {
    "tensor_parallel_degree": "tensor_model_parallel_size",
    "sep_parallel_degree": "sep_parallel_size",
    "pipeline_parallel_degree": "pipeline_model_parallel_size",
    "sharding_parallel_degree": "sharding_parallel_size",
    "data_parallel_degree": "data_parallel_size",
    "max_seq_length": "max_seq_len",
    "tokenizer_name_or_path": "tokenizer",
    "min_learning_rate": "min_lr",
    "eval_strategy": "evaluation_strategy",
}


# What transformers, TRL, LLaMA-Factory, ms-swift and PaddleFormers call our keys. Their values often differ from ours.
OTHER_NAMES = {
    name: ours
    for names, ours in {
        "gradient_checkpointing gradient_checkpointing_kwargs disable_gradient_checkpointing": "recompute",
        "cutoff_len max_length model_max_length block_size sequence_len": "max_seq_len",
        "data_seed": "seed, with split_seed for the rows that split holds out",
        "dataset datasets dataset_name dataset_dir train_file": "train_dataset_path",
        "eval_dataset val_dataset validation_file": "eval_dataset_path",
        "interleave_probs": "train_dataset_prob",
        "adapter_name_or_path adapters": "lora_path",
        "finetuning_type train_type tuner_type use_peft": "lora",
        "lora_r": "lora_rank",
        "lora_target target_modules": "lora_target_modules",
        "pref_loss": "loss_type",
        "pref_beta dpo_beta": "beta",
        "pref_ftx rpo_alpha": "sft_loss_ratio",
        "dpo_label_smoothing": "label_smoothing",
        "rlhf_type": "stage",
        "deepspeed fsdp fsdp_config": "sharding, with offload_model for offload",
        "context_parallel_size sequence_parallel_size": "sep_parallel_size",
        "flash_attn": "kernel",
        "pure_bf16": "bf16",
        "neat_packing": "packing",
        "lr": "learning_rate",
    }.items()
    for name in names.split()
}


def key(default: Any, description: str) -> Any:
    return Field(default=default, description=description)


def _synonyms(**meanings: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: meanings.get(str(value).strip().lower(), lower_case(value)))


def _checkpoint(value: Any) -> Any:
    words = {"latest": "latest", "true": "latest", "false": None, "none": None}
    return words.get(str(value).strip().lower(), expand_path(value))


def _reporters(value: Any) -> Any:
    return [lower_case(name) for name in comma_list(value) if str(name).lower() not in ("none", "no", "false")]


def _encoding(name: str) -> str:
    try:
        "a".encode(name)  # refuses codecs such as base64, which give no text
    except (LookupError, ValueError):
        raise ValueError("must name a text encoding, such as utf-8, gbk or utf-16") from None
    return codecs.lookup(name).name


def _size(value: Any) -> Any:
    if len(str(value)) > 20 or str(value).strip().startswith("-"):
        raise ValueError("must be a size of at most 20 characters, such as 2GiB")
    return value


class _WsdShape(Settings):
    num_decay_steps: Natural | None = None
    num_stable_steps: Natural | None = None
    decay_type: Annotated[Literal["linear", "cosine", "1-sqrt"], LowerCase] | None = None


def _wsd_shape(value: dict[str, Any]) -> dict[str, Any]:
    prefix = "lr_scheduler_kwargs."
    return validate(_WsdShape, canonical_keys(value, {}, prefix), prefix).model_dump(exclude_none=True)


Size = Annotated[ByteSize, BeforeValidator(_size)]
Several = Annotated[Count, at_most(2**16)]
Epochs = Annotated[float, Field(gt=0), at_most(10**6)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Paths = Annotated[tuple[UserPath, ...], BeforeValidator(as_list)]
Numbers = Annotated[tuple[NonNegative, ...], BeforeValidator(comma_list)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Names = Annotated[tuple[str, ...], BeforeValidator(comma_list)]
Alpha = Annotated[Positive | None, BeforeValidator(lambda value: None if str(value) == "-1" else value)]
TrainingKind = Annotated[Literal["sft", "dpo"], _synonyms(pt="sft")]
LossType = Annotated[Literal["sigmoid", "hinge", "ipo", "simpo"], LowerCase]
Limit = Annotated[Count | None, BeforeValidator(lambda value: None if str(value) in ("-1", "0") else value)]
Offload = Annotated[Literal["none", "host", "disk"], _synonyms(false="none", no="none", off="none")]
Decay = Annotated[
    Literal["linear", "cosine", "constant", "wsd"],
    _synonyms(constant_with_warmup="constant", warmup_stable_decay="wsd"),
]
WsdShape = Annotated[dict[str, Any], AfterValidator(_wsd_shape)]
SplitSeed = Annotated[Integer, Field(ge=-1)]
Sharding = Annotated[Literal["stage1", "stage2", "stage3"], LowerCase]
Kernel = Annotated[Literal["auto", "cuda", "native", "portable"], LowerCase]
Checkpoint = Annotated[str | None, BeforeValidator(_checkpoint)]
Reporters = Annotated[tuple[Literal["tensorboard", "visualdl", "wandb", "swanlab"], ...], BeforeValidator(_reporters)]
Strategy = Annotated[Literal["steps", "epoch", "no"], _synonyms(false="no")]


class ModelKeys(Settings):
    """Model"""

    model: dict[str, Any] = key({}, "Hugging Face config fields, with model_type; overrides the pretrained config")
    model_name_or_path: NameOrPath | None = key(None, "a pretrained model: its folder, or its name on the hub")
    tokenizer: NameOrPath | None = key(None, "bytes, a folder or a hub name; unset: the pretrained model's, else bytes")


class AdapterKeys(Settings):
    """LoRA"""

    lora: bool = key(False, "freeze the model, and train low-rank adapters on its linear layers")
    lora_rank: Annotated[Count, Field(le=4096)] = key(8, "the inner size of each adapter")
    lora_alpha: Alpha = key(None, "an adapter's output is multiplied by this over lora_rank; unset: twice lora_rank")
    lora_dropout: Fraction = key(0.0, "dropout on the adapters' input")
    lora_target_modules: Names = key((), "the layers to adapt, like q_proj,v_proj; unset: every linear of the blocks")
    lora_path: NameOrPath | None = key(None, "adapters to start from: a folder that peft wrote, or its name on the hub")


class ObjectiveKeys(Settings):
    """Objective"""

    stage: TrainingKind = key(
        "sft", "sft trains on the data's labels, also in pre-training; dpo on chosen and rejected answers"
    )
    beta: Positive = key(0.1, "DPO: a reward is this times the log-probability's change from the starting weights")
    loss_type: LossType = key("sigmoid", "DPO: sigmoid, hinge, ipo or simpo")
    label_smoothing: Annotated[Fraction, Field(le=0.5)] = key(0.0, "DPO: the share of preferences taken to be wrong")
    sft_loss_ratio: NonNegative = key(0.0, "DPO: the weight of the chosen answers' mean token loss, which is added")
    simpo_gamma: NonNegative = key(0.5, "the margin between the rewards that loss_type simpo asks for")
    router_aux_loss_coef: NonNegative | None = key(
        None, "the weight of the routers' balancing loss; by default the model's own, and 0 turns it off"
    )


class DataKeys(Settings):
    """Data"""

    train_dataset_path: Paths = key((), "a text, JSON, CSV, Parquet or .bin/.idx file, a folder, or a list of them")
    train_dataset_prob: Numbers = key((), "a weight for each training path, to blend them; unset: all data once")
    eval_dataset_path: Paths = key((), "evaluation data, in the same forms")
    encoding: Encoding = key("utf-8", "of the text, JSON and CSV data files, such as gbk or utf-16")
    split: Numbers = key((), "shares of train_dataset_path for training, evaluation and neither, like 98,2,0")
    split_seed: SplitSeed | None = key(
        None, "draws the rows of each share; -1 takes them in order; unset: 42, or -1 for .bin"
    )
    max_samples: Limit = key(None, "read only the first this many rows of each data path")
    max_train_samples: Limit = key(None, "the same, for train_dataset_path alone")
    max_eval_samples: Limit = key(None, "the same, for eval_dataset_path alone")
    ignored_fields: Names = key((), "fields of the data's rows and messages to leave unread, like label,tools")
    split_multi_turn: bool | None = key(None, "each answer of a chat is a document; unset: where reasoning needs it")
    max_seq_len: Count | None = key(None, "tokens in a whole sequence, over all ranks; unset: nothing labelled is cut")
    packing: bool = key(True, "put several short documents in one sequence, kept apart in attention")
    mlm_probability: Annotated[Fraction, Field(gt=0)] = key(0.15, "the share of tokens that BERT or T5 must restore")
    mean_noise_span_length: Annotated[Positive, Field(ge=1)] = key(3.0, "tokens in a span that T5 must restore")
    chat_template: UserPath | None = key(None, "a Jinja file that lays out messages; unset: the tokenizer's")
    data_cache_dir: UserPath | None = key(None, "where tokenized data is kept; unset: ~/.cache/paddle_seqpar")


class LayoutKeys(Settings):
    """Layout"""

    tensor_model_parallel_size: Count = key(1, "mp: ranks that split each weight matrix, and the sequence between them")
    sep_parallel_size: Count = key(1, "sep: ranks that split the sequence, and the heads in attention")
    pipeline_model_parallel_size: Count = key(1, "pp: ranks that split the layers")
    sharding_parallel_size: Count = key(1, "ranks that read different data and split the optimizer's state")
    data_parallel_size: Count = key(1, "dp: replicas that read different data; under a launcher, the other ranks")
    ddp_timeout: Count = key(1800, "seconds that a rank waits for the others before the job fails")


class MemoryKeys(Settings):
    """Memory"""

    chunk_size: Count | None = key(None, "tokens of the whole sequence in a chunk; unset: chosen for the device")
    recompute: bool = key(False, "keep only each block's input and attention output, and recompute the rest")
    offload: Offload = key("none", "where idle chunks wait: none, host or disk")
    offload_dir: UserPath | None = key(None, "the folder for offload: disk; unset: the temporary folder")
    offload_device_budget: Size = key(
        ByteSize(0), "how much of the keys, values and their gradients stays on the device, as 2GiB"
    )
    sharding: Sharding = key("stage1", "ZeRO: stage1 splits AdamW's state, stage2 gradients too, stage3 weights too")
    offload_model: bool = key(False, "weights, gradients and AdamW's state wait where offload says, split as by stage3")
    bf16: bool = key(False, "bfloat16 weights and activations, with float32 master weights")
    fp16: bool = key(False, "float16 weights and activations, with float32 master weights and loss scaling")
    scale_loss: Positive = key(2.0**15, "the first loss scale, with fp16")
    kernel: Kernel = key("auto", "the attention kernel: auto, cuda, native or portable")


class StepKeys(Settings):
    """Steps"""

    per_device_train_batch_size: Several = key(
        1, "sequences in a micro-batch of each data-parallel or sharding replica"
    )
    per_device_eval_batch_size: Several = key(1, "the same, in evaluation")
    gradient_accumulation_steps: Several = key(1, "micro-batches in a step")
    max_steps: Limit = key(None, "steps to train for; overrides num_train_epochs")
    num_train_epochs: Epochs = key(1.0, "passes over the training data")
    learning_rate: NonNegative = key(5e-5, "AdamW's peak learning rate")
    min_lr: NonNegative = key(0.0, "the learning rate at the end of the decay")
    warmup_steps: Natural = key(0, "steps over which the learning rate rises to its peak; overrides warmup_ratio")
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = key(0.0, "the warm-up as a share of all steps")
    lr_scheduler_type: Decay = key("linear", "the decay after warm-up: linear, cosine, constant or wsd")
    lr_scheduler_kwargs: WsdShape = key({}, "for wsd: num_decay_steps, num_stable_steps and decay_type")
    weight_decay: NonNegative = key(0.0, "AdamW's decoupled weight decay")
    adam_beta1: Fraction = key(0.9, "AdamW's decay of the mean gradient")
    adam_beta2: Fraction = key(0.999, "AdamW's decay of the mean squared gradient")
    adam_epsilon: Positive = key(1e-8, "AdamW's epsilon")
    max_grad_norm: NonNegative = key(1.0, "the global norm that gradients are clipped to; 0 turns clipping off")
    skip_non_finite_steps: bool = key(False, "go on after a step whose loss or gradient is not finite, as fp16 does")
    no_decay_parameters: Patterns = key(("*bias", "*norm*"), "shell patterns of parameter names with no weight decay")
    frozen_parameters: Patterns = key((), "shell patterns of parameter names that are not trained")
    lr_multipliers: dict[str, NonNegative] = key({}, "learning-rate factors by shell pattern, like {'*embed*': 0.1}")
    seed: Natural = key(42, "decides the initial weights, the data order and dropout")


class OutputKeys(Settings):
    """Output"""

    output_dir: UserPath | None = key(None, "the folder for metrics.jsonl and checkpoints")
    overwrite_output_dir: bool = key(False, "start afresh in a folder that holds another run's checkpoints")
    logging_steps: Count = key(1, "steps between lines of metrics, whose loss is the mean of those steps")
    compute_accuracy: bool = key(False, "also report the share of labels that are the model's likeliest token")
    do_train: bool = key(True, "false makes `train` refuse this config")
    evaluation_strategy: Strategy = key("steps", "when training evaluates: steps (by eval_steps), epoch or no")
    save_strategy: Strategy = key("steps", "when it saves: steps (by save_steps), epoch, or no for only at the end")
    eval_steps: Limit = key(None, "steps between evaluations; unset: only at the end")
    eval_on_start: bool = key(False, "also evaluate before the first step")
    metric_for_best_model: Annotated[str, Field(min_length=1)] | None = key(
        None, "the evaluation's figure that chooses the best checkpoint, like eval_loss"
    )
    greater_is_better: bool | None = key(None, "for that figure; unset: false for a loss or perplexity, else true")
    load_best_model_at_end: bool = key(False, "the best checkpoint is the run's result, also for later commands")
    early_stopping_patience: Count | None = key(None, "end the run after this many evaluations without improvement")
    early_stopping_threshold: NonNegative = key(0.0, "an improvement counts only if it is larger than this")
    save_steps: Limit = key(None, "steps between checkpoints; unset: only at the end")
    save_minutes: NonNegative = key(30.0, "a checkpoint after this long without one; the newest two stay; 0 for none")
    save_total_limit: Limit = key(None, "how many of the newest checkpoints to keep, besides the best; unset: all")
    resume_from_checkpoint: Checkpoint = key(None, "a checkpoint's folder, or latest for the newest in output_dir")
    allow_data_change: bool = key(False, "resume although the data files, tokenizer or chat template have changed")
    report_to: Reporters = key((), "any of tensorboard, visualdl, wandb and swanlab, to send the metrics there too")
    run_name: str | None = key(None, "the run's name in wandb and SwanLab; unset: that of output_dir")
    logging_dir: UserPath | None = key(None, "the folder for their files; unset: output_dir/tensorboard, and so on")


KEY_GROUPS = (ModelKeys, AdapterKeys, ObjectiveKeys, DataKeys, LayoutKeys, MemoryKeys, StepKeys, OutputKeys)
