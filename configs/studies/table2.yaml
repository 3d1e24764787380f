# Table 2 of the paper: every defense on five data sets.
grid:
  base: [{base: mnist, filterfl_paper_rho: 0.3}, cifar10, cifar100, gtsrb, tiny_imagenet]
  defense_type:
    [{attack_type: none, defense_type: none}, none, krum, median, rlr, trimmed_mean, weak_dp, flame,
     fltrust, flip, fldetector, fedredefense, filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings:
    comm_round: 30
    flip_warmup_steps: 20
    flip_steps: 3
    flip_refine_steps: 0
    fedredefense_first_iterations: 50
    fedredefense_iterations: 50
    fldetector_cold_start: 10
  grid: {random_seed: 0, base: [{base: mnist, filterfl_paper_rho: 0.3}]}
