# Llama 3.1 8B's shape at 2,097,152 tokens, on 8 GPUs of 80 GB. PLANNED, NOT RUN: the settings come from
#   paddle-seqpar plan configs/llama-8b-2m.yaml --device cuda --memory 80GB
# Offload pins about 1.1 TiB of the machine's memory; with less, use offload: disk on a fast local drive.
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
  max_position_embeddings: 2097152
  rope_theta: 500000
  rope_scaling:
    rope_type: llama3
    factor: 256
    low_freq_factor: 1
    high_freq_factor: 4
    original_max_position_embeddings: 8192

max_seq_len: 2097152
sep_parallel_size: 8
bf16: true
recompute: true
offload: host

learning_rate: 2e-5
warmup_steps: 10
lr_scheduler_type: cosine
