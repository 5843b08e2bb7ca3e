# DPO on all the weights, sized for two CPU cores. `python tools/recipe.py dpo` writes the data and runs it.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: dpo
beta: 0.1
# DPO alone widens the gap between the answers. This also makes the chosen one likelier, which a short run needs.
sft_loss_ratio: 1.0

train_dataset_path: runs/stock/dpo-train.jsonl
eval_dataset_path: runs/stock/dpo-eval.jsonl
max_seq_len: 1024
sep_parallel_size: 2

max_steps: 20
learning_rate: 5.0e-5
warmup_ratio: 0.1

output_dir: runs/smollm2-dpo
eval_steps: 10
