"""What each option of TRL's scripts, and of the published recipes, is here. trl_files.py applies these tables."""

from typing import Any

Values = dict[str, Any]

TRAINER_DEFAULTS = {
    "epochs": 3.0,
    "optimizer": "adamw",
    "schedule": "linear",
    "warmup_from_zero": True,
    "max_grad_norm": 1.0,
    "seed": 42,
    "remat": True,
    "chat": False,
}
DEFAULTS: dict[str, Values] = {
    "sft": TRAINER_DEFAULTS | {"learning_rate": 2e-5, "max_length": 1024},
    "reward": TRAINER_DEFAULTS | {"learning_rate": 1e-4, "max_length": 1024},
    "dpo": TRAINER_DEFAULTS | {"learning_rate": 1e-6, "max_length": 1024},
    "kto": TRAINER_DEFAULTS | {"learning_rate": 1e-6, "max_length": 1024},
    "grpo": TRAINER_DEFAULTS | {"learning_rate": 1e-6, "max_new_tokens": 512, "ratio_threshold": None},
    "ppo": {"learning_rate": 1.41e-5},
}
"""TRL's, where they differ from ours and depend on no other option. They are 1.20's, and for PPO 0.11.4's."""
ROWS_PER_DEVICE, SAVE_STEPS, LORA_RANK, LORA_ALPHA = 8, 500, 16, 32
ALL_CHECKPOINTS = 1_000_000

RENAMED = {
    "model_name_or_path": "model",
    "model_name": "model",
    "dataset_name": "data",
    "dataset_config": "subset",
    "dataset_prompt_column": "prompt_column",
    "dataset_text_field": "text_column",
    "output_dir": "out",
    "chat_template_path": "chat_template",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "save_steps": "checkpoint_every",
    "save_total_limit": "keep_checkpoints",
    "eval_steps": "eval_every",
    "gradient_checkpointing": "remat",
    "activation_checkpointing": "remat",
    "full_determinism": "deterministic",
    "router_aux_loss_coef": "router_aux_coef",
    "max_seq_length": "max_length",
    "precompute_ref_log_probs": "precompute_reference",
    "center_rewards_coefficient": "center_coef",
    "rpo_alpha": "sft_coef",
    "simpo_gamma": "simpo_margin",
    "num_generations": "group_size",
    "num_generations_eval": "eval_samples",
    "max_prompt_length": "max_prompt_tokens",
    "max_completion_length": "max_new_tokens",
    "response_length": "max_new_tokens",
    "num_iterations": "ppo_epochs",
    "num_ppo_epochs": "ppo_epochs",
    "epsilon": "clip",
    "epsilon_high": "clip_high",
    "top_entropy_quantile": "top_entropy_quantile",
    "delta": "dual_clip",
    "mask_truncated_completions": "mask_truncated",
    "reward_model_path": "reward",
    "reward_model_name_or_path": "reward",
    "kl_estimator": "kl_penalty",
    "init_kl_coef": "kl_coef",
    "target": "kl_target",
    "horizon": "kl_horizon",
    "cliprange": "clip",
    "cliprange_value": "value_clip",
    "vf_coef": "value_coef",
    "use_score_scaling": "scale_scores",
    "use_score_norm": "center_scores",
}
_AGGREGATIONS = {"grpo": "sequence", "dapo": "token", "bnpo": "token", "dr_grpo": "constant"}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
EIGHT_BIT_ADAMW = ("paged_adamw_8bit", "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit")
CHOICES: dict[str, dict[Any, Values]] = {
    "loss_type": {
        **{name: {"loss_aggregation": aggregation} for name, aggregation in _AGGREGATIONS.items()},
        **{name: {"loss": name} for name in ("cispo", "sapo", "sigmoid", "ipo", "simpo")},
    },
    "importance_sampling_level": {"sequence": {"loss": "gspo"}},
    "scale_rewards": {
        **{value: {"advantages": "normalized"} for value in ("group", True)},
        **{value: {"advantages": "unscaled"} for value in ("none", False)},
    },
    "lr_scheduler_type": {
        name: {"schedule": name.partition("_with_")[0]}
        for name in ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_min_lr", "inverse_sqrt")
    },
    "optim": {
        **{name: {"optimizer": "adamw"} for name in (*_ADAMW, *EIGHT_BIT_ADAMW)},
        **{name: {"optimizer": name} for name in ("adafactor", "sgd")},
    },
    "load_in_4bit": {True: {"quantize": "nf4"}},
    "load_in_8bit": {True: {"quantize": "int8"}},
    "adap_kl_ctrl": {False: {"kl_target": None}},
}
AS_OURS = {
    "model_revision": "main",
    "bnb_4bit_quant_type": "nf4",
    "lora_modules_to_save": "score",
    "completion_only_loss": True,
    "assistant_only_loss": True,
    "average_tokens_across_devices": True,
    "truncation_mode": "keep_start",
    "repetition_penalty": 1,
    "importance_sampling_level": "token",
    "multi_objective_aggregation": "sum_then_normalize",
    "f_divergence_type": "reverse_kl",
    "num_mini_batches": 1,
    "adap_kl_ctrl": True,
    "max_steps": -1,
    "adam_epsilon": 1e-8,
}
"""The one value of each that is what we do anyway."""
SWITCHES = """
fp16 packing sync_ref_model use_weighting use_adaptive_entropy lora_dropout use_dora cpo_alpha early_stopping
use_bnb_nested_quant load_best_model_at_end load_in_4bit load_in_8bit label_smoothing_factor auto_find_batch_size
ignore_data_skip resume_from_checkpoint datasets lr_scheduler_kwargs debug use_rslora
"""
"""These ask for nothing when they are false, 0 or empty. No option does when it is null."""

NO_EFFECT = """
push_to_hub* hub_* overwrite_hub_revision callbacks benchmarks
logging_* log_* wandb_* trackio_* project run_name disable_tqdm num_completions_to_print include_* skip_memory_metrics
save_strategy save_only_model save_on_each_node save_safetensors overwrite_output_dir enable_jit_checkpoint
restore_callback_states_from_checkpoint do_train do_eval do_predict per_device_eval_batch_size *_full_eval
eval_delay eval_on_start eval_do_concat_batches eval_use_gather_object eval_accumulation_steps batch_eval_metrics
prediction_loss_only metric_for_best_model greater_is_better precompute_ref_batch_size
dataloader_* dataset_num_proc preprocessing_num_workers remove_unused_columns length_column_name *streaming
ddp_* fsdp* deepspeed ds3_* accelerator_config local_rank num_processes ignore_bias_buffers use_cpu tf32
*vllm* use_transformers_* attn_implementation use_flash_attention_2 *liger* *_checkpointing_kwargs use_cache
padding_free pad_to_multiple_of pad_token torch_compile* torch_empty_cache_steps activation_offloading disable_dropout
cast_lm_head_to_fp32 lora_task_type bnb_4bit_quant_storage trust_remote_code
ref_model_* packing_strategy entropy_coef_* entropy_target vespo_* f_alpha_divergence_coef discopop_tau
"""
"""These publish, log, or steer torch and its servers. The last line only tunes what is refused if it is on."""
DIFFERENCES = {
    "lora_dropout": "adapters train without dropout",
    "eos_token": "a reply ends with its chat template's end of turn, or with the model's EOS",
    "assistant_only_loss": "of a conversation, only the assistant's turns are trained",
    "max_prompt_length": "rows are cut at max_length alone, as in TRL 1.20",
    "optim": "AdamW's moments are float32, and not 8 bits",
    "report_to": "only wandb and tensorboard are written to",
    "shuffle_dataset": "rows are always shuffled",
    "train_sampling_strategy": "rows are always shuffled",
}
"""What a run does in place of these. It goes ahead, and says so."""
REPLACED_BY = {
    "reward_funcs cosine_* repetition_n_grams repetition_max_penalty code_* *_provider *_router_url "
    "parallel_code_exec_per_proc soft_punish_cache max_completion_len": "reward",
    "fp16 torch_dtype dtype": "dtype",
    "loss_type loss_weights": "loss",
    "scale_rewards": "advantages",
    "optim optim_args": "optimizer",
    "lr_scheduler_*": "schedule",
    "model_revision": "model",
    "load_best_model_at_end": "keep_best",
    "per_device_train_batch_size gradient_accumulation_steps steps_per_generation generation_batch_size "
    "mini_batch_size packing": "batch_size",
}
"""Where one of these cannot be taken, that setting stands in for it, once the command line gives it."""
