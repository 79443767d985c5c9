# In the style of the alignment handbook's. The test gives the model, the data and the folder.
bf16: false
use_cpu: true
attn_implementation: eager

use_peft: true
lora_r: 4
lora_alpha: 12
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, o_proj, down_proj]

per_device_train_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 4
learning_rate: 1.0e-2
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.2
warmup_ratio: 0.1
weight_decay: 0.1
max_grad_norm: 0.2
max_length: 64

logging_steps: 1
save_strategy: "no"
hub_model_id: nobody/tiny-sft
