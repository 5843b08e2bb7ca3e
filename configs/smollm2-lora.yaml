# A chat fine-tune with LoRA, sized for two CPU cores. `python tools/recipe.py lora` writes the data and runs it.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
lora: true
lora_rank: 8

train_dataset_path: runs/stock/lora-train.jsonl
eval_dataset_path: runs/stock/lora-eval.jsonl
max_seq_len: 1024
sep_parallel_size: 2

learning_rate: 1.0e-3
warmup_ratio: 0.1

output_dir: runs/smollm2-lora
eval_steps: 8
