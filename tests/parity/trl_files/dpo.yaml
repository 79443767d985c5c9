# It leaves LoRA's alpha and targets, the schedule and the clipping to TRL's defaults.
bf16: false
use_cpu: true

use_peft: true
lora_r: 4

beta: 0.3
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
num_train_epochs: 4
learning_rate: 5.0e-3
adam_beta1: 0.8
adam_beta2: 0.95
adam_epsilon: 1.0e-4
warmup_ratio: 0.3

logging_steps: 1
save_strategy: "no"
