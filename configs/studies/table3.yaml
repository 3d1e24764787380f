# Table 3 of the paper: every defense on CIFAR-10, by label skew.
base: cifar10
grid:
  partition_alpha: [{partition_method: homo}, 1.0, 0.5, 0.1]
  defense_type:
    [{attack_type: none, defense_type: none}, none, krum, median, rlr, trimmed_mean, weak_dp, flame,
     fltrust, flip, fldetector, fedredefense, filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings:
    comm_round: 20
    model_width: 8
    frequency_of_the_test: 2
    flip_warmup_steps: 20
    flip_steps: 3
    flip_refine_steps: 0
    fedredefense_first_iterations: 50
    fedredefense_iterations: 50
    fldetector_cold_start: 10
  grid: {random_seed: 0, partition_alpha: [{partition_method: homo}, 0.1]}
