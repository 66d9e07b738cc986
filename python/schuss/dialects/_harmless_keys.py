"""The keys that each dialect knows not to bear on the optimizer. Any other that is not read is a warning.

They concern the model, the data, the loss, parallelism, compute types, logging and files. A list has names
and globs, and no glob covers a key with one of the optimizer's words, such as "lr" or "decay".
"""

OLMO = """
run_name seed epoch dry_run model data tokenizer evaluators eval_* fast_forward_batches
global_train_batch_size device_* save_* remote_save_folder force_save_unsharded no_pre_train_checkpoint
load_path* try_load_latest_save sharded_checkpointer new_style_checkpoints canceled_check_interval
extra_steps_after_cancel time_limit stop_at stop_after early_stopping_factor precision compile
distributed_strategy fsdp ddp activation_checkpointing softmax_auxiliary_loss auxiliary_loss_multiplier
fused_loss wandb speed_monitor console_log_interval gen1_gc_interval *_profiling hf_datasets_cache_dir
module_outputs_save_steps
"""

# Of the experiment, its train module and its trainer, which in 1.x had the train module's keys.
OLMO_CORE = """
_CLASS_ type enabled run_name launch model dataset data_loader init_seed backend rank_microbatch_size
max_sequence_length compile_* float8_config dp_config tp_config pp_config cp_config ep_config ac_config
grad_accum_in_fp32 autocast_precision z_loss_multiplier fused_loss label_ignore_index state_dict_save_opts
state_dict_load_opts load_key_mapping expand_shared_qk_norm_on_load max_duration hard_stop save_folder
save_overwrite work_dir load_path load_strategy load_trainer_state device checkpointer no_checkpoints no_evals
checkpoints_to_eval *_interval async_bookkeeping bookkeeping_soft_timeout
"""
# Classes, or the usual names in a file without them: in lower case, without underscores and "callback".
OLMO_CORE_CALLBACKS = """
beaker checkpointer listcheckpointer checkpointreadynotifier configsaver hfconverter modelmerge metricsaver
consolelogger comet wandb slacknotifier profiler garbagecollector monkeypatcher sequencelengthscheduler
evaluator lmevaluator lmevaluatorcallbackconfig downstreamevaluator downstreamevaluatorcallbackconfig
gapmonitor gpumonitor gpumemorymonitor speedmonitor stabilitymonitor float8handler moehandler metrics
"""

# With the flags of NVIDIA's Megatron-LM, and of the usual launchers.
MEGATRON = """
-m -u -p -n -np -N --nproc* --nnodes --node* --master* --rdzv* --standalone --max?restarts --tee --redirects
--hostfile --num_gpus --num_nodes --include --exclude --launcher --rank --local?rank

--num-* --*-num-layers --decoder-* --encoder-* --hidden-* --ffn-hidden-size --kv-* --q-lora-rank --qk-*-dim
--qk-layernorm --v-head-dim --multi-latent-attention --group-query-attention --attention-* --window-*
--mlp-type --*position-embedding* --rotary-* --*rope-* --yarn-* --mscale* --relative-attention-* --*vocab-*
--normalization --norm-epsilon --*layernorm-1p --layernorm-epsilon --apply-residual-connection-post-layernorm
--*-gelu --swiglu --squared-relu --quick-geglu --*-bias-linear --add-qkv-bias
--untie-embeddings-and-output-weights --onnx-safe --bert-* --hybrid-* --mamba-* --mtp-* --spec
--use-mcore-models --use-legacy-models --transformer-impl --topk --moe-* --disable-moe-* --expert-*
--enable-expert-tensor-parallelism --use-tutel --retro-* --retriever-* --init-method-* --*embedding-init*
--no-initialization --seed --data-parallel-random-init --vision-* --img-* --patch-dim --swin-* --mask-*
--biencoder-* --ict-* --kd --kd-* --mos --load-teacher --calculate-per-token-loss

--micro-batch-size --global-batch-size --*seq-length --*data-* --*-path --*-dir --split --merge-file
--tokenizer-* --tiktoken-* --trust-remote-code --dataloader-* --repeated-dataloader --mock-data --*mmap-*
--mmap-warmup --*-in-corpus --reset-position-ids --reset-attention-mask --eod-mask-loss --short-seq-prob
--fim-* --sft --sft-* --no-create-attention-mask-in-dataloader --multiprocessing-context --random-ltd
--sample-rate

--*-parallel --*-parallel-size --pipeline-* --distributed-* --DDP-impl --ddp-* --overlap-* --no-overlap-*
--tp-* --cp-comm-type --no-async-tensor-model-parallel-allreduce --no-scatter-gather-tensors-in-pipeline
--lazy-mpu-init --use-ring-exchange-p2p --standalone-embedding-stage --enable-zbh1-*
--no-contiguous-buffers-in-local-ddp --use-cpu-initialization --use-*fsdp* --use-nccl-ub --zero-*
--remote-device --use-pin-memory --use-mics --recompute-* --*-activations --*activation-checkpointing
--checkpoint-* --contigious-checkpointing --synchronize-each-layer --*-fusion --use-flash-attn*
--no-persist-layer-norm --disable-mem-efficient-ln --*-in-fp32 --grad-reduce-in-bf16
--fp32-residual-connection --fp16-lm-cross-entropy --fp8-* --no-fp8-wgrad --*-query-key-layer-scaling
--*cuda-graph* --manual-gc* --empty-unused-memory-level --deterministic-mode

--save --save-* --no-save-optim --no-save-rng --load --load-tag --no-load-rng --*ckpt-* --async-save
--pretrained-checkpoint --use-checkpoint-args --universal-checkpoint --exit-* --kill-switch-file --adlr-*
--log-* --no-log-* --log-optimizer-states-to-tensorboard --tensorboard-* --timing-* --wandb-* --*one-logger*
--no-barrier-with-level-1-timing --profile* --eval-* --inference-* --no-check-for-nan-in-loss-and-grad
"""

DEEPSPEED = """
optimizer scheduler train_batch_size train_micro_batch_size_per_gpu *gradient_accumulation* _comment*
prescale_gradients gradient_predivide_factor sparse_gradients *communication_data_type data_types
fp32_allreduce disable_allgather disable_python_gc zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
aio compile activation_checkpointing pipeline tensor_parallel expert_parallel
use_data_before_expert_parallelism elasticity hybrid_engine sparse_attention curriculum_learning
dataloader_drop_last vocabulary_size autotuning checkpoint datastates nebula steps_per_print *_breakdown
dump_state log_level timers flops_profiler comms_logger comms_config monitor_config csv_monitor tensorboard
wandb comet
"""
DEEPSPEED_UNUSED_FP16 = "*loss_scale* initial_scale_power *hysteresis auto_cast fp16_master_weights_and_grads"
DEEPSPEED_ZERO = """
stage3_* *_bucket_* allgather_* reduce_scatter overlap_comm contiguous_gradients round_robin_gradients
offload_param cpu_offload cpu_offload_param* cpu_offload_use_pin_memory sub_group_size elastic_checkpoint
load_from_fp32_weights *_threshold max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save
ignore_unused_parameters legacy_stage1 parameter_alignment zero_hpz_partition_size zero_quantized_* mics_*
memory_efficient_linear pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings leaf_module
enable_sanity_checks use_all_reduce_for_fetch_params retain_gpu_grad_partition_until_step
save_muon_momentum_buffer_in_memory
"""
DEEPSPEED_OFFLOAD = """
nvme_path buffer_count pin_memory pipeline_read pipeline_write fast_init ratio super_offload
cpuadam_cores_perc
"""

# Of `trainer.init`, and of the top level in version 1.
CEREBRAS = """
device backend model_dir seed loop checkpoint logging loggers autorestart train_input eval_input runconfig
csconfig wandb
"""
CEREBRAS_CALLBACKS = """
*Flags Log* Compute* Dump* *Profiler *Listener *EvalHarness Save* *Notification CheckLoss NaNChecker
CountParams KeepNCheckpoints ModelEvalMetrics ModelZooParamsMetadata SamplesStreamedInfo DebugArgsPath
EarlyExit HFCacheDir FlopUtilization Lora WeightCompression
"""

PROTENIX = """
finetune project run_name base_dir *_interval eval_* iters_to_accumulate load_*checkpoint_path load_strict
load_params_only skip_load_step use_wandb wandb_id seed deterministic* ema_decay ema_mutable_param_keywords
train_* test_* data esm model c_* mc_dropout_* n_blocks max_atoms_per_token no_bins sigma_data diffusion_*
blocks_per_ckpt hidden_scale_up dtype triangle_* enable_* use_* find_unused_parameters skip_amp infer_setting
inference_noise_scheduler sample_diffusion *_permutation loss loss_metrics_sparse_enable metrics
"""

# With those of TRL's trainers and scripts, and of releases before transformers 5.
TRANSFORMERS = """
nproc_per_node nnodes node_rank master_* rdzv_* standalone num_gpus num_processes m u _* output_dir
overwrite_output_dir run_name project *seed do_* resume_from_checkpoint num_train_epochs *batch_size
gradient_accumulation_steps average_tokens_across_devices label_* neftune_noise_alpha bf16* fp16_* tf32
half_precision_backend *_checkpointing *_checkpointing_kwargs activation_offloading torch_* torchdynamo
jit_mode_eval use_liger* liger_* use_cache use_cpu no_cuda use_ipex use_mps_device tpu_* log_* logging_*
report_to disable_tqdm trackio_* include_* eval_* evaluation_strategy batch_eval_metrics prediction_loss_only
save_* hub_* push_to_hub* enable_jit_checkpoint load_best_model_at_end metric_for_best_model greater_is_better
ignore_data_skip restore_callback_states_from_checkpoint full_determinism accelerator_config
parallelism_config dataloader_* remove_unused_columns train_sampling_strategy group_by_length
length_column_name ddp* fsdp* local_rank debug skip_memory_metrics past_index mp_parameters ray_*
use_legacy_prediction_loop predict_with_generate generation_* sortish_sampler

env model_* tokenizer_* trust_remote_code dtype attn_implementation use_peft lora_* use_rslora use_dora
load_in_* bnb_* use_bnb_nested_quant dataset* streaming test_split_size ignore_bias_buffers chat_template*
*_token max_*length truncation_mode shuffle_dataset packing* padding_free pad_to_* *_loss loss_* *_coef
*_coefficient disable_dropout precompute_ref_* ref_model* sync_ref_model ld_alpha f_divergence_type beta
use_weighting discopop_tau *desirable_weight num_generations* num_iterations num_completions_to_print
steps_per_generation temperature top_* min_p repetition_penalty cache_implementation use_vllm vllm_*
vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min ds3_gather_for_generation epsilon
epsilon_high delta sapo_* vespo_* reward_* importance_sampling_level multi_objective_aggregation scale_rewards
mask_truncated_completions *entropy* max_tool_calling_iterations off_policy_mask_threshold
use_bias_correction_kl cast_lm_head_to_fp32 use_transformers_* transformers_continuous_batching_config
"""
AXOLOTL = """
base_model* cls_model_config revision_of_model processor_type num_labels reinit_weights strict plugins adapter
peft* gptq* qat quantiz* llmcompressor unfrozen_parameters freeze_mm_modules full_finetune lisa_* num_epochs
val_set_size test_datasets pretrain* sequence_len *sample_packing* *_sample_len max_packed_sequence_len
train_on_inputs *tokens resize_token_embeddings* skip_prepare_dataset push_dataset_to_hub streaming_*
shuffle_* curriculum_sampling hf_use_auth_token *float16 fp8* *attention *attn* flash_optimum *kernel*
use_*moe experts_* tiled_mlp llama4_* dsv4_* nvfp4_* use_onebitllms compile device_map low_cpu_mem_usage
experimental_* *_size expert_parallel_* use_ray rl rl_beta trl vllm ebft diffusion kto_* orpo_alpha dpo_*
process_reward_model *eaft* *wandb* *swanlab* *mlflow* *comet* *otel* use_tensorboard *_per_epoch
early_stopping_patience gc_steps auto_resume_from_checkpoints torchdistx_path
"""
LLAMA_FACTORY = """
stage finetuning_type adapter_* additional_target create_new_adapter pissa_* oft_* freeze_* use_llama_pro
mixture_of_depths quantization_* double_quantization flash_attn shift_attn rope_scaling use_unsloth*
*liger_kernel *_kernels use_reentrant_gc use_kt kt_* pure_bf16 fp8* upcast_* resize_vocab *_tokens cache_dir
template media_dir cutoff_len max_samples val_size mix_strategy interleave_probs buffer_size *packing
train_on_prompt mask_history tokenized_path overwrite_cache preprocessing_* default_system enable_thinking
image_* video_* audio_* pref_* dpo_* kto_* simpo_gamma ppo_* asft_alpha eaft_alpha *swanlab* compute_accuracy
disable_shuffling early_stopping_steps apollo_* badam_* resources_per_worker placement_strategy
"""

TORCHTITAN = """
job profiling metrics model parallelism activation_checkpoint compile quantize float8 mx comm
memory_estimation fault_tolerance experimental validation debug
"""
TORCHTITAN_TRAINING = """
dataset* dataloader *batch_size seq_len enable_cpu_offload mixed_precision_* gc_* compile seed deterministic
"""

GPT_NEOX = """
*parallel* num_* *_size seq_length max_position_embeddings norm *_epsilon pos_emb rotary_* no_weight_tying
gpt_j_* attention_* sparsity_config sliding_window_width gmlp_attn_dim activation mlp_multiple_of
use_bias_in_* moe_* te_* make_vocab_size_divisible_by *init_method *_fusion *_dropout seed data_* *_data_paths
*_data_weights split *_file tokenizer_type train_epochs checkpoint_* partition_activations
synchronize_each_layer keep_last_n_checkpoints save load extra_save_iters override_lr_scheduler eval_* log_*
*_dir *wandb* *comet* profile* memory_profiling* distributed_backend hostfile launcher deepspeed_slurm
global_num_gpus comment
"""
