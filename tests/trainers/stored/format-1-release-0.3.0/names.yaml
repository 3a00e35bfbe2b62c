# The names that release 0.3.0 writes into users' files.
attacks:
  fgsm: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity,
    smoothing, scales, fade_to, early_stop]
  r-fgsm: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity,
    smoothing, scales, fade_to, early_stop]
  step-ll: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity,
    smoothing, scales, fade_to, early_stop]
  i-fgsm: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity,
    smoothing, scales, fade_to, early_stop]
  pgd: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity, smoothing,
    scales, fade_to, early_stop]
  mi-fgsm: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity,
    smoothing, scales, fade_to, early_stop]
  ni-fgsm: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity,
    smoothing, scales, fade_to, early_stop]
  dim: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity, smoothing,
    scales, fade_to, early_stop]
  tim: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity, smoothing,
    scales, fade_to, early_stop]
  sim: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity, smoothing,
    scales, fade_to, early_stop]
  si-ni-fgsm: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity,
    smoothing, scales, fade_to, early_stop]
  si-ni-ti-dim: [steps, step_size, random_start, restarts, loss, targets, noise, least_likely, momentum, nesterov, diversity,
    smoothing, scales, fade_to, early_stop]
  cw: [steps, rounds, lr, constant, confidence, early_stop]
  deepfool: [steps, classes, overshoot]
  square: [queries, patience]
  autoattack: [steps, queries]
  joint-pgd: [steps, step_size, restarts, loss, targets]
  shared-joint-pgd: [steps]
  one-pixel: [population, generations, batch_size]
  sparse-pgd: [steps, restarts, loss, targets]
  patch-pgd: [steps, step_size, places, trial_steps, restarts, loss, targets, momentum]
  occlusion: [queries]
  universal-patch: [image, rotation, least_scale]
threats:
  linf: [eps, valid_range]
  l2: [eps, valid_range]
  sparse: [pixels, valid_range]
  patch: [size, valid_range]
  joint: [eps, weight_eps, relative, biases, valid_range]
  waveform: [eps, valid_range]
defenses:
  smoothing: [ablation, width, stride, threshold, encoding, drop_tokens]
  clipped: [scale, shift]
  patchguard: [patch]
  bagcert: [margin]
  patchcleanser: [patch, masks, fill, candidates]
  gaussian: [sigma, draws, prediction_draws, alpha, seed]
  lgs: [gradients, block, overlap, threshold, strength]
  watermarking: [blind, threshold, kernel, area, radius]
certifiers: [ibp, crown-ibp, crown, alpha-crown, branch-and-bound, norm-product, defense, votes-by-place]
attack_losses: [cross_entropy, margin, ratio, divergence]
objectives:
  standard: [name]
  gce: [name, form, alpha, cross_entropy]
  defense: [name]
  adversarial: [name, steps, step_size, random_start, predicted_labels, clean_weight, ramp, loss, alpha]
  trades: [name, beta, steps, step_size, ramp]
  ensemble: [name, sources, source_epochs, steps, clean_weight, ramp]
  ibp: [name, kappa, kappa_start, warmup, ramp, eps_factor, regulariser, saturation, init]
  centred_ibp: [name, kappa, kappa_start, warmup, ramp, eps_factor, regulariser, saturation, init]
  nonsingular: [name, loss, alpha, beta, kappa, warmup, ramp, eps_factor, weight_eps_factor]
  patch_ibp: [name, places, count, candidates, kappa, warmup, ramp, init]
  crown_ibp: [name, crown, fusion, kappa, kappa_start, warmup, ramp, eps_factor, regulariser, saturation, init]
  sabr: [name, box, shrink, steps, step_size, attack_factor, kappa, kappa_start, warmup, ramp, eps_factor, regulariser,
    saturation, init]
  mtl_ibp: [name, alpha, mix, steps, step_size, attack_factor, kappa, kappa_start, warmup, ramp, eps_factor, regulariser,
    saturation, init]
  taps: [name, back, latent_steps, gradient_scale, box, shrink, steps, step_size, attack_factor, kappa, kappa_start, warmup,
    ramp, eps_factor, regulariser, saturation, init]
config_sections:
  data: [source, root, batch_size, validation, crop, flip, classes, image_size, channels, test_fraction, workers, args,
    audio, sample_rate, seconds]
  network: [name, args, weights, pretrained, mean, std, resize, defense, defense_args]
  optimizer: [name, lr, other_lr, momentum, weight_decay, schedule, warmup, decay_start, milestones, gamma, l1, average,
    population_statistics, adaptive, sparsity]
  evaluation: [split, samples, attack_samples, batch_size, threats, attacks, sources, certifiers, budget, budget_per_sample,
    refine, earlier, examples, audit, curve, curve_samples]
  trainer: [accelerator, strategy, profiler, callbacks, compile, cuda_graphs, checkpoint_seconds, devices, num_nodes,
    precision, fast_dev_run, max_epochs, min_epochs, max_steps, min_steps, max_time, limit_train_batches, limit_val_batches,
    val_check_interval, check_val_every_n_epoch, num_sanity_val_steps, log_every_n_steps, enable_progress_bar, enable_model_summary,
    accumulate_grad_batches, gradient_clip_val, gradient_clip_algorithm, deterministic, benchmark, detect_anomaly, enable_autolog_hparams]
  wandb: [mode, project, entity, name, group, tags, checkpoint]
state_dict_digests: {mlp: 7864a669a4e32b61, cnn: d16384106cfed329, gowal_small: 2f5878e332bd6cc6, gowal_medium: f0181e361cea0707,
  gowal_large: fa2929f386584352, cnn7: e2a7d5222ceaa916, resnet: c5cf72aa929df41a, small_bagnet: 1b5cdaa2eeb8f298, bagnet9: 3c79d0e88fc42d2d,
  bagnet17: 1b20710489edb80b, bagnet33: eff5c5b51e0e3515, keyword_cnn: 317a19ed1134bbe3, speaker_net: fc2e322ec4fc3853,
  waveform_cnn: b1f9ff9540884653}
