# In the style of open-r1's.
bf16: false
use_cpu: true

use_peft: true
lora_r: 4
lora_alpha: 8
lora_dropout: 0.0
lora_target_modules: all-linear

beta: 0.04
temperature: 0.8
num_generations: 4
max_completion_length: 6
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
max_steps: 4
learning_rate: 5.0e-3
lr_scheduler_type: cosine
warmup_ratio: 0.1

logging_steps: 1
log_level: error
save_strategy: "no"
