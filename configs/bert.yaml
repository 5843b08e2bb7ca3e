# Pre-trains a small byte-level BERT on masked tokens and sentence order, over two ranks. tools/demo.sh writes the text.
# To fine-tune it, export it, name the export as model_name_or_path, and give JSON Lines with text and label.
model:
  model_type: bert
  vocab_size: 512
  hidden_size: 128
  intermediate_size: 256
  num_hidden_layers: 2
  num_attention_heads: 4
  max_position_embeddings: 2048
tokenizer: bytes

train_dataset_path: runs/demo.txt
split: 95,5
max_seq_len: 2048

sep_parallel_size: 2
chunk_size: 1024

max_steps: 100
learning_rate: 1.0e-3
warmup_steps: 10

output_dir: runs/bert
