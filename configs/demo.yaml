# What tools/demo.sh trains: a small byte-level Llama, with each 4,096-token sequence split over two ranks
# and streamed in four chunks. The script writes runs/demo.txt first.
model:
  model_type: llama
  vocab_size: 256
  hidden_size: 128
  intermediate_size: 256
  num_hidden_layers: 2
  num_attention_heads: 2
  head_dim: 32
  max_position_embeddings: 4096
  # Larger first weights and faster rotation let attention find the nearby bytes within a few hundred steps.
  initializer_range: 0.1
  rope_theta: 1000
tokenizer: bytes

train_dataset_path: runs/demo.txt
max_seq_len: 4096

sep_parallel_size: 2
chunk_size: 1024

max_steps: 350
learning_rate: 3.0e-3
min_lr: 3.0e-4
warmup_steps: 20
lr_scheduler_type: cosine
adam_beta1: 0.8
adam_beta2: 0.95

output_dir: runs/demo
