# Llama 3.1 8B's shape at 1,048,576 tokens, on one GPU of 24 GB. PLANNED, NOT RUN: the settings come from
#   paddle-seqpar plan configs/llama-8b-1m-24gb.yaml --device cuda --memory 24GB
# Offload needs about 750 GB: set offload_dir to a fast local drive. A step of one document takes an hour or more.
# To train, give train_dataset_path and output_dir, and model_name_or_path for the pretrained weights and tokenizer.
model:
  model_type: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  rms_norm_eps: 1e-5
  max_position_embeddings: 1048576
  rope_theta: 500000
  rope_scaling:
    rope_type: llama3
    factor: 128
    low_freq_factor: 1
    high_freq_factor: 4
    original_max_position_embeddings: 8192

max_seq_len: 1048576
bf16: true
recompute: true
offload: disk
offload_model: true
offload_device_budget: 6GiB

learning_rate: 2e-5
warmup_steps: 10
lr_scheduler_type: cosine
